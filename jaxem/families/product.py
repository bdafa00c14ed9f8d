"""Mixed data: groups of columns that are independent within a component."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.captions import Captions, nest_captions
from jaxem.core.flags import Flags
from jaxem.core.geometry.base import nest_violation
from jaxem.core.geometry.composite import CompositeGeometry
from jaxem.core.identification import Unidentified, nest_reports
from jaxem.core.newton.objective import NumericalPart
from jaxem.core.params import Fixed, get_nested_fixed
from jaxem.core.stats import RowStats
from jaxem.data.arrays import check_count
from jaxem.data.container import Data
from jaxem.families.base import Family, FamilyTraits, Kernel, find_data_violations
from jaxem.families.residuals import Residuals, concatenate_residuals
from jaxem.utils.struct import PyTree, static

Parts = tuple[PyTree, ...]


class ProductKernel(Kernel):
    """The kernel that sums the log-densities of the column groups."""

    def __init__(self, split: Callable[[Data], list[Data]], kernels: list[Kernel]) -> None:
        self.split, self.kernels = split, kernels

    @property
    def width(self) -> int:
        return sum(kernel.width for kernel in self.kernels)

    def compute_features(self, chunk: Data) -> list[Any]:
        return [
            k.compute_features(part)
            for k, part in zip(self.kernels, self.split(chunk), strict=True)
        ]

    def build_log_joint(self, log_weights: Array) -> Callable[[list[Any]], Array]:
        terms = [kernel.build_log_joint(jnp.zeros_like(log_weights)) for kernel in self.kernels]
        return lambda features: sum(
            (term(part) for term, part in zip(terms, features, strict=True)), log_weights[:, None]
        )

    def compute_sums(self, features: list[Any], responsibilities: Array) -> list[PyTree]:
        pairs = zip(self.kernels, features, strict=True)
        return [kernel.compute_sums(part, responsibilities) for kernel, part in pairs]

    def compute_statistics(self, sums: list[PyTree]) -> tuple[Array, Parts]:
        parts = [
            kernel.compute_statistics(part) for kernel, part in zip(self.kernels, sums, strict=True)
        ]
        return parts[0][0], tuple(stats for _, stats in parts)


class ProductGeometry(CompositeGeometry):
    """The space of a tuple with the parameters of each column group."""

    def split(self, tree: Parts) -> Parts:
        return tree

    def join(self, template: Parts, subtrees: Sequence[PyTree]) -> Parts:
        return tuple(subtrees)

    def split_fixed(self, fixed: Fixed) -> list[Fixed]:
        return [get_nested_fixed(fixed, str(index)) for index in range(len(self.parts))]

    def describe_violation(self, part_index: int, message: str) -> str:
        return f"in group {part_index}, {nest_violation(part_index, message)}"


class _Group(NamedTuple):
    """One group of columns, with its share of the arguments of a call."""

    number: int
    family: Family
    columns: tuple[int, ...]
    params: PyTree
    data: Any
    fixed: Fixed


class Product(Family):
    """A family for each group of columns. The parameters are a tuple with one entry per group.

    Args:
        families: The family of each group.
        columns: For each family, a column index or a list of indices. Every column of the data must
            belong to exactly one group.
    """

    families: Any
    columns: Any = static()

    def __post_init__(self) -> None:
        families = vars(self)["families"] = tuple(self.families)
        if not families or not all(isinstance(family, Family) for family in families):
            raise TypeError("families must be a list such as [Gaussian(), Categorical(3)].")
        if any(family.order for family in families):
            raise ValueError("A Product cannot hold an autoregression.")
        groups = vars(self)["columns"] = tuple(
            tuple(check_count(j, "each of the columns", minimum=0) for j in np.atleast_1d(group))
            for group in self.columns
        )
        if len(groups) != len(families) or not all(groups):
            raise ValueError(f"columns must have a group for each of the {len(families)} families.")
        if sorted(self._order) != list(range(len(self._order))):
            raise ValueError(f"columns must name each column once, from 0, but is {groups}.")

    @property
    def _order(self) -> list[int]:
        return [j for group in self.columns for j in group]

    @property
    def traits(self) -> FamilyTraits:
        parts = [family.traits for family in self.families]
        return FamilyTraits(
            data_fields=frozenset().union(*(part.data_fields for part in parts)),
            is_discrete=all(part.is_discrete for part in parts),
            needs_rows=any(part.needs_rows for part in parts),
            has_missing_value_kernel=any(part.has_missing_value_kernel for part in parts),
            has_subcomponents=any(part.has_subcomponents for part in parts),
        )

    @property
    def geometry(self) -> ProductGeometry:
        return ProductGeometry([family.geometry for family in self.families])

    def split(self, data: Data) -> list[Data]:
        """Return the columns of `data` in each group, as a `Data` for each group."""
        if data.x.shape[1] != len(self._order):
            raise ValueError(
                f"x has {data.x.shape[1]} columns but the Product has {len(self._order)}."
            )
        parts = [data.select(group) for group in self.columns]
        return [
            part if _takes_errors(family) else part.replace_unchecked(error_variances=None)
            for family, part in zip(self.families, parts, strict=True)
        ]

    def _join(self, parts: Any, axis: int) -> Array:
        """Concatenate the groups' `parts` along `axis`, in the column order of the data."""
        return jnp.take(jnp.concatenate(parts, axis), np.argsort(self._order), axis)

    def _get_groups(
        self, params: Parts | None = None, data: Data | None = None, fixed: Fixed = ()
    ) -> list[_Group]:
        nothing = [None] * len(self.families)
        shares = params or nothing, nothing if data is None else self.split(data)
        return [
            _Group(number, *group, get_nested_fixed(fixed, str(number)))
            for number, group in enumerate(zip(self.families, self.columns, *shares, strict=True))
        ]

    # E-step and M-step

    def kernel(self, params: Parts, data: Data) -> ProductKernel:
        groups = self._get_groups(params, data)
        return ProductKernel(self.split, [g.family.kernel(g.params, g.data) for g in groups])

    def build_density_kernel(self, params: Parts, data: Data) -> ProductKernel:
        kernels = [
            g.family.build_density_kernel(g.params, g.data) for g in self._get_groups(params, data)
        ]
        return ProductKernel(self.split, kernels)

    def add_row_stats(self, stats: Parts, rows: RowStats) -> Parts:
        groups = self._get_groups(data=rows.data)
        return tuple(
            g.family.add_row_stats(stats[g.number], RowStats(g.data, rows.q)) for g in groups
        )

    def get_block_cost(self, n_components: int, n_columns: int) -> float | None:
        costs = [g.family.get_block_cost(n_components, len(g.columns)) for g in self._get_groups()]
        return 4 if any(costs) else None

    def maximize(self, params: Parts, counts: Array, stats: Parts, fixed: Fixed) -> Parts:
        groups = self._get_groups(params, fixed=fixed)
        return tuple(g.family.maximize(g.params, counts, stats[g.number], g.fixed) for g in groups)

    def leap(
        self, params: Parts, new_params: Parts, counts: Array, stats: Parts, fixed: Fixed
    ) -> tuple[Parts, Array] | None:
        results = [
            g.family.leap(g.params, new_params[g.number], counts, stats[g.number], g.fixed)
            for g in self._get_groups(params, fixed=fixed)
        ]
        if not (steps := [result[1] for result in results if result]):
            return None
        pairs = zip(results, new_params, strict=True)
        return tuple(result[0] if result else new for result, new in pairs), jnp.concatenate(steps)

    def scaled_step(self, params: Parts, new_params: Parts, counts: Array) -> Array | None:
        groups = self._get_groups(params)
        steps: Any = [g.family.scaled_step(g.params, new_params[g.number], counts) for g in groups]
        return None if any(step is None for step in steps) else jnp.hstack(steps)

    def scale_m_step(
        self, params: Parts, new_params: Parts, counts: Array, stats: Parts
    ) -> Array | None:
        steps: Any = [
            g.family.scale_m_step(g.params, new_params[g.number], counts, stats[g.number])
            for g in self._get_groups(params)
        ]
        return None if any(step is None for step in steps) else jnp.hstack(steps)

    def get_numerical_parts(
        self, params: Parts, counts: Array, stats: Parts, fixed: Fixed
    ) -> list[NumericalPart]:
        return [
            part.nest(g.number).select_columns(g.columns)
            for g in self._get_groups(params, fixed=fixed)
            for part in g.family.get_numerical_parts(g.params, counts, stats[g.number], g.fixed)
        ]

    def restate(self, counts: Array, stats: Parts, params: Parts, new_params: Parts) -> Parts:
        return tuple(
            g.family.restate(counts, stats[g.number], g.params, new_params[g.number])
            for g in self._get_groups(params)
        )

    def expected_log_density(
        self, params: Parts, old_params: Parts, counts: Array, stats: Parts
    ) -> Array:
        terms = [
            g.family.expected_log_density(g.params, old_params[g.number], counts, stats[g.number])
            for g in self._get_groups(params)
        ]
        return reduce(jnp.add, terms)

    def log_prior(self, params: Parts) -> Array | float:
        return sum(g.family.log_prior(g.params) for g in self._get_groups(params))

    def with_weak_prior(self, data: Data, n_components: int) -> Self:
        groups = self._get_groups(data=data)
        return self.replace(
            families=[g.family.with_weak_prior(g.data, n_components) for g in groups]
        )

    def points(self, sample: Data) -> Array:
        return jnp.hstack([g.family.points(g.data) for g in self._get_groups(data=sample)])

    def start(self, sample: Data, responsibilities: Array) -> Parts:
        return tuple(
            g.family.start(g.data, responsibilities) for g in self._get_groups(data=sample)
        )

    def draw_start(self, key: Array, sample: Data, responsibilities: Array) -> Parts:
        groups = self._get_groups(data=sample)
        return tuple(g.family.draw_start(key, g.data, responsibilities) for g in groups)

    # Sampling, imputation and conditioning

    def sample(self, params: Parts, key: Array, labels: Array, conditioning_data: Data) -> Array:
        placeholder = jnp.zeros((len(labels), len(self._order)), conditioning_data.x.dtype)
        groups = self._get_groups(params, conditioning_data.replace_unchecked(x=placeholder))
        keys = jax.random.split(key, len(groups))
        return self._join(
            [g.family.sample(g.params, keys[g.number], labels, g.data) for g in groups], 1
        )

    def impute(self, params: Parts, chunk: Data, posterior: Array) -> tuple[Array, Array]:
        parts = [
            g.family.impute(g.params, g.data, posterior) for g in self._get_groups(params, chunk)
        ]
        means, variances = (self._join(moments, 0) for moments in zip(*parts, strict=True))
        return means, variances

    def draw_missing(self, params: Parts, key: Array, labels: Array, chunk: Data) -> Array:
        groups, keys = self._get_groups(params, chunk), jax.random.split(key, len(params))
        parts = [g.family.draw_missing(g.params, keys[g.number], labels, g.data) for g in groups]
        return self._join(parts, 1)

    def condition(self, params: Parts, row: Data, kept: tuple[int, ...]) -> tuple[Family, Parts]:
        conditionals, columns = [], []
        for g in self._get_groups(params, row):
            if kept_in_group := tuple(i for i, j in enumerate(g.columns) if j in kept):
                conditionals.append(g.family.condition(g.params, g.data, kept_in_group))
                columns.append([kept.index(g.columns[i]) for i in kept_in_group])
        families, parts = zip(*conditionals, strict=True)
        return Product(families, columns), parts

    # Validation

    def check_shapes(self, params: Parts, n_components: int, data: Data | None) -> None:
        if not isinstance(params, tuple) or len(params) != len(self.families):
            raise TypeError("components must be a tuple with the parameters of each family.")
        for g in self._get_groups(params, data):
            g.family.check_shapes(g.params, n_components, g.data)

    def n_codes(self, n_columns: int) -> Sequence[int | None]:
        counts = [count for g in self._get_groups() for count in g.family.n_codes(len(g.columns))]
        return [counts[j] for j in np.argsort(self._order)]

    def takes_censoring(self, n_columns: int) -> bool:
        return True  # `data_violations` checks each group.

    def check_data(self, data: Data) -> None:
        for g in self._get_groups(data=data):
            g.family.check_data(g.data)

    def data_violations(self, data: Data) -> dict[str, Array]:
        violations: dict[str, Array] = {}
        for g in self._get_groups(data=data):
            for message, violated in find_data_violations(g.family, g.data).items():
                if "{column}" in message:
                    violated = self._expand_mask(g, violated)
                violations[message] = violations.get(message, False) | violated
        if (errors := data.error_variances) is None:
            return violations
        if errors.ndim == 3:
            raise ValueError("A Product needs error_variances shaped like x, not covariances.")
        is_exact = self._join(
            [np.full(len(g.columns), not _takes_errors(g.family)) for g in self._get_groups()], 0
        )
        message = "column {column} of x is not Gaussian, so its error_variances must be 0"
        return violations | {message: data.reduce_any(errors > 0) & is_exact}

    def _expand_mask(self, group: _Group, mask: Array) -> Array:
        """Return a `mask` of the columns of `group` as a mask of all the columns."""
        return jnp.zeros(len(self._order), bool).at[np.array(group.columns)].set(mask)

    # Before and after a fit

    def prepare(self, data: Data, n_components: int) -> Self:
        groups = self._get_groups(data=data)
        return self.replace(families=[g.family.prepare(g.data, n_components) for g in groups])

    def needs_exact_objective(self, params: Parts, data: Data) -> Array | bool:
        groups = self._get_groups(params, data)
        return reduce(
            operator.or_, (g.family.needs_exact_objective(g.params, g.data) for g in groups)
        )

    def compute_residuals(self, params: Parts, chunk: Data, fixed: Fixed) -> Residuals | None:
        groups = self._get_groups(params, chunk, fixed)
        return concatenate_residuals(
            [g.family.compute_residuals(g.params, g.data, g.fixed) for g in groups]
        )

    def sort_key(self, params: Parts) -> Array:
        return self.families[0].sort_key(params[0])

    def captions(self, params: Parts, data: Data) -> Captions:
        captions: Captions = {}
        for g in self._get_groups(params, data):
            captions |= nest_captions(g.number, g.family.captions(g.params, g.data))
        return captions

    def flags(self, params: Parts, sizes: Array, fixed: Fixed) -> Flags:
        parts = [
            g.family.flags(g.params, sizes, g.fixed) for g in self._get_groups(params, fixed=fixed)
        ]

        def merge_component_flags(flags: list[Array | None]) -> Array | None:
            masks = [flag for flag in flags if flag is not None]
            return jnp.stack(masks).any(axis=0) if masks else None

        def merge_column_flags(flags: list[Array | None]) -> Array:
            pairs = zip(flags, self.columns, strict=True)
            return self._join([np.zeros(len(g), bool) if f is None else f for f, g in pairs], 0)

        excesses = [excess for part in parts if (excess := part.excess_log_likelihood) is not None]
        return Flags(
            excess_log_likelihood=reduce(jnp.add, excesses) if excesses else None,
            at_bound=merge_component_flags([part.at_bound for part in parts]),
            spurious=merge_component_flags([part.spurious for part in parts]),
            constant_columns=merge_column_flags([part.constant_columns for part in parts]),
            unresolved=merge_column_flags([part.unresolved for part in parts]),
        )

    def find_unidentified(
        self, params: Parts, data: Data, marginals: Array | None, fixed: Fixed
    ) -> list[Unidentified]:
        return [
            report.replace(columns=self._expand_mask(g, report.columns))
            for g in self._get_groups(params, data, fixed)
            for report in nest_reports(
                g.number, g.family.find_unidentified(g.params, g.data, marginals, g.fixed)
            )
        ]


def _takes_errors(family: Family) -> bool:
    return "error_variances" in family.traits.data_fields
