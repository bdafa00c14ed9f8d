"""Checks for models with more parameters than a row's distribution has degrees of freedom."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxem.core.identification import Unidentified, mask_whole_leaves
from jaxem.core.params import get_leaf_names
from jaxem.utils.struct import PyTree


def report_excess_factors(params: Any, factor_count: int, noise: str) -> list[Unidentified]:
    """Report factor analysers with more parameters than their covariances have (Ledermann 1937)."""
    component_count, column_count = params.means.shape
    noise_count = {"diagonal": component_count * column_count, "tied": column_count}.get(noise, 0)

    def is_identified(q: int) -> bool:
        loading_count = column_count * q - math.comb(q, 2)
        return noise_count <= component_count * (math.comb(column_count + 1, 2) - loading_count)

    if is_identified(factor_count):
        return []
    max_count = max(filter(is_identified, range(factor_count)))
    reason = (
        f"n_factors is {factor_count}, but {column_count} columns identify at most {max_count}. "
        "Use fewer factors or spherical noise"
    )
    entries = mask_whole_leaves(params, ["loadings", "uniquenesses"])
    return [Unidentified(reason, entries, jnp.zeros(column_count, bool))]


def report_excess_classes(
    params: PyTree, class_count: int, category_counts: Sequence[int | None]
) -> list[Unidentified]:
    """Report a latent class model with more parameters than its table has cells (Goodman 1974)."""
    sizes = [count for count in category_counts if count]
    if len(sizes) < len(category_counts):
        return []
    max_count = math.prod(sizes) // (1 + sum(size - 1 for size in sizes))
    if class_count <= max_count:
        return []
    reason = (
        f"n_components is {class_count}, but the categories of {len(sizes)} columns identify at "
        f"most {max_count}. Use fewer components or more columns"
    )
    entries = mask_whole_leaves(params, get_leaf_names(params))
    return [Unidentified(reason, entries, jnp.zeros(len(sizes), bool))]
