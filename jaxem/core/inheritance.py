"""Whether a user's subclass of a built-in model or family still computes as the built-in one."""

import functools

# These methods receive only the user's parameters and data, never preconditioned or padded ones.
_BOUNDARY_METHODS = frozenset(
    {
        *("captions", "check_data", "check_shapes", "condition", "draw_missing", "forecast"),
        *("impute", "predict", "sample", "sample_given", "sample_posterior", "with_weak_prior"),
    }
)


def overrides_computation(subclass: type) -> bool:
    """Return whether a user's `subclass` overrides a built-in member that a fit computes with.

    Such a member, say an M-step that clips the means, may rely on the data's own coordinates and on
    seeing every row. The fit then neither preconditions nor summarises the data.
    """
    return bool(_find_overrides(subclass) - _BOUNDARY_METHODS)


def overrides_any_member(subclass: type) -> bool:
    """Return whether a user's `subclass` overrides any built-in method or property."""
    return bool(_find_overrides(subclass))


@functools.cache
def _find_overrides(subclass: type) -> frozenset[str]:
    """Return the built-in methods and properties that a user's `subclass` overrides."""
    classes = subclass.__mro__
    base_index = next(i for i, cls in enumerate(classes) if cls.__module__.startswith("jaxem."))
    names = {name for cls in classes[:base_index] for name in vars(cls) if name[:2] != "__"}
    members = {name: getattr(classes[base_index], name, None) for name in names}
    return frozenset(
        name for name, member in members.items() if callable(member) or isinstance(member, property)
    )
