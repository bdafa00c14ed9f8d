"""The work that surrounds every public function."""

import functools
from collections.abc import Callable

import jax

from jaxem.core.model import Model
from jaxem.core.names import match_column_names
from jaxem.core.precision import select_precision
from jaxem.utils.control import is_transformed
from jaxem.utils.hardware import select_hardware
from jaxem.utils.meshes import adapt_to_mesh
from jaxem.utils.static_leaves import thaw_static_leaves


def public_call[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function: select its mesh, hardware and dtype, and match column names."""
    return adapt_to_mesh(select_hardware(match_column_names(_isolate(select_precision(function)))))


def _isolate[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to run with jaxem's JAX options, and to return the user's own leaves."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # An accelerator would round the products in a user's model to 10 bits or fewer. NaN is an
        # ordinary value here: it marks missing data, rejected trials and the end of a history.
        with jax.default_matmul_precision("highest"), jax.debug_nans(False), jax.debug_infs(False):
            result = function(*args, **kwargs)
        # A transformed function cannot return a leaf that is not an array.
        return result if is_transformed() else thaw_static_leaves(result, keep=Model)

    return call
