"""The derivative of a maximiser, by the implicit function theorem."""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array

from jaxem.numerics.krylov import solve_symmetric
from jaxem.utils.struct import PyTree


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiate_stationary_point(
    function: Callable[[Array, PyTree], Array], best: Array, inputs: PyTree
) -> Array:
    """Return `best`, the maximiser of `function(·, inputs)`, with implicit derivatives."""
    return best


@differentiate_stationary_point.defjvp
def _implicit_derivative_jvp(
    function: Callable[[Array, PyTree], Array],
    primals: tuple[Array, PyTree],
    tangents: tuple[Array, PyTree],
) -> tuple[Array, Array]:
    best = differentiate_stationary_point(function, *primals)
    inputs = primals[1]
    gradient = jax.grad(function)
    rhs = jax.jvp(partial(gradient, best), (inputs,), (tangents[1],))[1]
    hessian = jax.linearize(lambda vector: gradient(vector, inputs), best)[1]
    return best, solve_symmetric(lambda vector: -hessian(vector), rhs)
