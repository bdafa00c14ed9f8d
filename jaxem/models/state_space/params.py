"""The parameters of a state-space model, and their representation as three regressions."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxem.core.masks import EntryMask, get_masks
from jaxem.core.params import Fixed, Params
from jaxem.families.regression.multivariate import LinearParams
from jaxem.numerics import linalg

PARTS = ("initial", "transitions", "emissions")
COLUMNS = dict(zip(PARTS, [("mean",), *[("offset", "matrix", "inputs")] * 2], strict=True))
NAMES = tuple(f"{part}.{name}" for part in PARTS for name in (*COLUMNS[part], "covariance"))
REQUIRED = (
    "initial.mean",
    *(f"{p}.{name}" for p in PARTS[1:] for name in ("matrix", "covariance")),
)

# Parameters by their dotted names.
Values = dict[str, Any]


class Initial(Params):
    """The distribution of a sequence's first state.

    Attributes:
        mean: Shape ``(k,)``.
        covariance: Shape ``(k, k)``. If None, the transition noise covariance is used.
    """

    mean: Any = None
    covariance: Any = None


class Equation(Params):
    """y = matrix z + offset + inputs u + noise, for a state z and covariates u.

    Attributes:
        matrix: Shape ``(len(y), k)``.
        covariance: The noise covariance: a matrix, its diagonal, or one variance if spherical.
        offset: Shape ``(len(y),)``, or None for no offset.
        inputs: Shape ``(len(y), len(u))``, or None for no covariate term.
    """

    matrix: Any = None
    covariance: Any = None
    offset: Any = None
    inputs: Any = None


class SSMParams(Params):
    """The parameters of a `LinearGaussianSSM`. Fields listed in the model's `known` are None."""

    initial: Initial
    transitions: Equation
    emissions: Equation

    @classmethod
    def of(cls, values: Values) -> SSMParams:
        """Build the parameters from `values`, a dict keyed by dotted names."""

        def select_part(part: str) -> Values:
            pairs = ((name.partition("."), value) for name, value in values.items())
            return {name: value for (parent, _, name), value in pairs if parent == part}

        return cls(
            Initial(**select_part(PARTS[0])), *(Equation(**select_part(part)) for part in PARTS[1:])
        )


def _get_block_widths(values: Values, part: str) -> dict[str, int]:
    """Return the width of each design block of `part`, always starting with the intercept."""
    intercept_name, *slope_names = (f"{part}.{name}" for name in COLUMNS[part])
    return {intercept_name: 1} | {
        name: np.shape(values[name])[1] for name in slope_names if name in values
    }


def build_regression(values: Values, part: str) -> LinearParams:
    """Return the regression for `part`, whose coefficients concatenate its blocks of `values`."""
    intercept_name, *slope_names = _get_block_widths(values, part)
    blocks = [jnp.asarray(values[name]) for name in slope_names]
    intercept = (
        jnp.asarray(values[intercept_name])
        if intercept_name in values
        else jnp.zeros_like(blocks[0][:, 0])
    )
    covariance = values.get(f"{part}.covariance", values["transitions.covariance"])
    return LinearParams(
        jnp.hstack([intercept[:, None], *blocks])[None], jnp.asarray(covariance)[None]
    )


def split_regression(values: Values, part: str, regression: LinearParams) -> Values:
    """Invert `build_regression`: split `regression` by dotted name, in the layout of `values`."""
    blocks = _get_block_widths(values, part)
    pieces = jnp.split(regression.coefficients[0], np.cumsum(list(blocks.values()))[:-1], axis=1)
    coefficients = dict(zip(blocks, [pieces[0][:, 0], *pieces[1:]], strict=True))
    return coefficients | {f"{part}.covariance": regression.covariances[0]}


def broadcast_over_blocks(values: Values, part: str, function: Callable[[str], Any]) -> Any:
    """Return `function(name)` for each design block of `part`, repeated for each of its columns."""
    pieces = [(function(name), width) for name, width in _get_block_widths(values, part).items()]
    xp: Any = np if all(isinstance(value, bool) for value, _ in pieces) else jnp
    return xp.concatenate([xp.broadcast_to(value, (width,)) for value, width in pieces])


def find_fixed_coefficients(values: Values, part: str, fixed: Fixed) -> NDArray[np.bool_]:
    """Return the entries that the masks in `fixed` hold, laid out as the coefficients of `part`."""
    masks, size = get_masks(fixed), build_regression(values, part).coefficients.shape[1]
    return np.hstack(
        [
            masks[name].is_fixed.reshape(size, width)
            if name in masks
            else np.zeros((size, width), bool)
            for name, width in _get_block_widths(values, part).items()
        ]
    )


def count_redundant_parameters(
    values: Values, fixed: Fixed, masks: dict[str, EntryMask], structure: str
) -> Array:
    """Return the dimension of the state transforms z + X z + s that preserve the `fixed` values.

    They must also preserve the `masks` and the `structure` of the transition covariance. These
    transforms leave the likelihood unchanged, so each dimension removes one free parameter.
    """
    a, c = values["transitions.matrix"], values["emissions.matrix"]
    k, covariance = len(a), values["transitions.covariance"]
    identity = jnp.eye(k, dtype=a.dtype)
    covariance = covariance if structure == "full" else identity * jnp.atleast_1d(covariance)[None]
    units = jnp.sqrt(jnp.diag(covariance))

    def compute_constraint_residuals(vector: Array) -> Array:
        x = vector[k:].reshape(k, k) * units[:, None] / units[None]
        # Only a transition offset or a fixed unit root can absorb a shift of the origin.
        can_shift = "transitions.offset" in values or "transitions.matrix" in fixed
        s = vector[:k] * units
        changes = {
            "initial.mean": x @ values["initial.mean"] + s,
            "transitions.matrix": x @ a - a @ x,
            "transitions.offset": x @ values.get("transitions.offset", 0 * s) + s - a @ s,
            "emissions.matrix": c @ x,
            "emissions.offset": c @ s,
            "transitions.covariance": (covariance_change := linalg.symmetrize(x @ covariance)),
        }
        if (name := "transitions.inputs") in values:
            changes[name] = x @ values[name]
        if (name := "initial.covariance") in values:
            changes[name] = linalg.symmetrize(x @ values[name])
        constraints = [
            change for name, change in changes.items() if name in fixed or name not in values
        ]
        for name in sorted(masks.keys() & changes.keys()):
            is_diagonal = changes[name].ndim > masks[name].is_fixed.ndim
            constraints.append(
                masks[name].measure_violation(
                    jnp.diag(changes[name]) if is_diagonal else changes[name]
                )
            )
        constraints.append(0 * s if can_shift else s)
        if structure != "full":
            constraints.append(covariance_change * (1 - identity))
        if structure == "spherical":
            constraints.append(jnp.diag(covariance_change) - covariance_change[0, 0])
        return jnp.concatenate([change.ravel() for change in constraints])

    return linalg.count_null_directions(compute_constraint_residuals, jnp.zeros(k + k * k, a.dtype))
