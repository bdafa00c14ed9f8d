"""Conversion and validation of a public function's arguments, and compilation once per shape."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.compilation import RunTime, compiled, select_compile_options
from jaxem.core.fixed import FixedNames, resolve_fixed
from jaxem.core.inheritance import overrides_computation
from jaxem.core.model import Model
from jaxem.core.params import cast
from jaxem.core.problem import prepare_model
from jaxem.core.protocols import Prediction, require_method
from jaxem.data.arrays import get_working_dtype
from jaxem.data.buckets import is_padded, pad_like, pad_to_bucket, remove_bucket_padding
from jaxem.data.container import OPTIONAL_FIELDS, Data, check_covariate_categories
from jaxem.data.groups import sort_into_groups
from jaxem.data.missing import sum_weights_by_missingness
from jaxem.data.schema import DECLARE_CATEGORIES_ADVICE, Header, encode_numbers
from jaxem.data.shards import mark_sharded_rows
from jaxem.data.stream import Stream
from jaxem.utils.control import is_eager, is_traced
from jaxem.utils.static_leaves import freeze_static_leaves
from jaxem.utils.struct import PyTree

# The maximum number of values of x to pad. On larger data, the copy and the weights would slow a
# warm call noticeably.
_MAX_SINGLE_USE_SIZE, _MAX_REUSED_SIZE = 2**16, 2**20


def validate_params(model: Model, params: PyTree, data: Data | None) -> PyTree:
    """Return `params` in the dtype of `data` (their own if it is None), and check their shapes."""
    check_model_type(model)
    if data is None:
        dtype = get_working_dtype(jnp.result_type(*jax.tree.leaves(freeze_static_leaves(params))))
    else:
        dtype = data.x.dtype
    params = cast(params, dtype)
    model.check_shapes(params, data)
    return params


def check_model_type(model: Any) -> None:
    """Raise TypeError unless `model` is a `Model`."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jaxem.Model, such as a Mixture, not {model!r}.")


def validate_data(model: Model, value: Any) -> Data:
    """Convert the `data` argument `value` of a public function to the `Data` that `model` takes."""
    check_fields(model, data := encode_data(model, value))
    data = sort_into_groups(model.preprocess_data(data))
    if any(column.categories for column in data.headers.get("x", ())):
        _check_categories(model, data)
    return data


def pad_data(model: Model, data: Data, others: PyTree = (), *, is_reused: bool = True) -> Data:
    """Return validated `data` padded to a common size, if the call is eager and `model` allows it.

    Args:
        model: The model.
        data: The data. They are unchanged if they are already padded, or committed to a device.
        others: The other arguments of the call.
        is_reused: Whether several programs will read the data, which repays a larger copy.
    """
    if is_padded(data) or data.x.size > (_MAX_REUSED_SIZE if is_reused else _MAX_SINGLE_USE_SIZE):
        return data
    if data.is_grouped or not (model.can_pad(data) and is_eager((model, data, others))):
        return data
    return data if getattr(data.x, "committed", False) else pad_to_bucket(data, is_reused)


def encode_data(model: Model, value: Any) -> Data:
    """Return `value` as a `Data`, with numeric categories encoded where `model` takes codes."""
    check_model_type(model)
    data = as_in_memory_data(value)
    if "x" not in data.headers:
        return data
    return as_in_memory_data(data.match({"x": encode_header(model, data.headers["x"])}))


def encode_header(model: Model, header: Header) -> Header:
    """Return the header of x with the numeric categories that `model` takes as codes encoded."""
    if not any(column.numbers for column in header):
        return header
    return encode_numbers(header, model.n_codes(len(header)))


def _check_categories(model: Model, data: Data) -> None:
    """Raise if `model` treats a categorical column as numeric, or expects other categories."""
    for column, expected in zip(data.columns(), model.n_codes(data.x.shape[1]), strict=False):
        if (count := len(column.categories)) and expected not in (None, count):
            numeric_advice = "quantities there; drop it, or use families.Categorical"
            advice = f"{expected}; {DECLARE_CATEGORIES_ADVICE}" if expected else numeric_advice
            raise ValueError(
                f"column {column.name!r} of x has {count} categories, but the model takes {advice}."
            )


def as_in_memory_data(value: Any) -> Data:
    """Return `value` as a `Data` for the duration of one call, or raise if it is a stream."""
    if isinstance(value, Stream | Iterator) or callable(value):
        raise TypeError("Only fit, e_step and log_likelihood take a stream; this needs an array.")
    data = value if isinstance(value, Data) else Data.from_shared_memory(value)
    if error := vars(data).get("_precision_error"):
        raise error
    return data


def check_fields(model: Model, data: Data) -> None:
    """Raise if the model would ignore a field of the data, or a covariate's codes are ambiguous."""
    check_covariate_categories(data.headers)
    for name in OPTIONAL_FIELDS:
        is_given = getattr(data, name) is not None or (name == "groups" and data.is_grouped)
        if is_given and name not in model.traits.data_fields:
            raise ValueError(f"The data have {name}, which no part of this model uses.")


def is_typed_key(value: Any) -> bool:
    """Return whether `value` is an array of new-style PRNG keys."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def check_key(key: Any) -> None:
    """Raise unless `key` is one PRNG key, of either style."""
    # A legacy key has two words, or four for the rbg generators.
    if not (key.shape == () if is_typed_key(key) else np.shape(key) in ((2,), (4,))):
        raise TypeError(f"key is {key!r}; give one PRNG key, such as jax.random.key(0).")


def violations(model: Model, params: PyTree, data: Data | None) -> dict[str, Array]:
    """Return ``{error message: is violated}`` for each constraint on `params` and `data`."""
    is_finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]).all()
    flags = {message: flag & is_finite for message, flag in model.violations(params).items()}
    flags = {f"Invalid parameters: {message}": flag for message, flag in flags.items()}
    flags["Invalid parameters: all values must be finite"] = ~is_finite
    return flags if data is None else flags | data_violations(model, data)


def data_violations(model: Model, data: Data) -> dict[str, Array]:
    """Return ``{error message: is violated}`` for each constraint on `data` alone."""
    return data.violations() | model.data_violations(data)


def find_fit_violations(model: Model, data: Data) -> dict[str, Array]:
    """Return `data_violations` plus the constraints that apply only when `data` are fitted."""
    flags = data_violations(model, data)
    if data.missingness is not None:
        message = "column {column} of x has nothing observed; drop it"
        flags[message] = sum_weights_by_missingness(data)[0] == 0
    if data.censoring is not None:
        above, below = (
            data.reduce_any((data.censoring != s) & ~jnp.isnan(data.x)) for s in (1, -1)
        )
        message = "column {column} of x is censored on one side throughout, so there is no maximum"
        flags[message] = above != below
    return flags


def check_values(model: Model, data: Data, *, fitted: bool = False) -> None:
    """Raise if concrete `data` violate a constraint, including those of a fit if `fitted`."""
    with select_compile_options(data, model):
        raise_violations(_data_violations(model, data, fitted), data)


@compiled(static_argnums=2, run_time=RunTime.NEGLIGIBLE)
def _data_violations(model: Model, data: Data, fitted: bool) -> dict[str, Array]:
    return (find_fit_violations if fitted else data_violations)(model, data)


def is_any_violated(violated: dict[str, Array]) -> Array:
    """Return whether any flag is set in `violated`, a result of `violations`."""
    return jnp.stack([jnp.array(False), *(flag.any() for flag in violated.values())]).any()


def raise_violations(violated: dict[str, Array], data: Data | None = None) -> None:
    """Raise ValueError with the first message in `violated` whose flag is set, unless it is traced.

    A message that contains ``{column}`` has one flag for each column of `data`, on its last axis.
    """
    if not is_traced(violated):
        for message, flag in violated.items():
            if np.asarray(flag).any():
                if data is not None and "{column}" in message:
                    message = message.replace("{column}", data.name(np.argwhere(flag)[0][-1]))
                raise ValueError(f"{message}.")


def call[T](
    function: Callable[..., T],
    model: Model,
    params: PyTree,
    data: Any,
    *args: Any,
    fixed: FixedNames | None = None,
    may_pad: bool = True,
    run_time: RunTime = RunTime.SHORT,
    **statics: Any,
) -> T:
    """Validate the arguments, and return `function(model, params, data, *args, **statics)`.

    Args:
        function: The function to compile. It must be defined at module level, since it is part of
            the compilation cache key.
        model: The model.
        params: The user's parameters.
        data: The user's data, or `NO_DATA` if `function` needs none.
        *args: Further traced arguments.
        fixed: Unless None, these names are resolved to leaves and passed as `fixed=`.
        may_pad: Whether `function` may receive padded data. Its arguments and results must then
            have no entry for each row, and it must draw no random number for each row.
        run_time: How long `function` runs on small data.
        **statics: Static keyword arguments.
    """
    data = None if data is NO_DATA else validate_data(model, data)
    params = validate_params(model, params, data)
    if fixed is not None:
        statics["fixed"] = resolve_fixed(model, params, fixed)
    if may_pad and data is not None:
        data = pad_data(model, data, (params, args), is_reused=False)
    if data is not None and not overrides_computation(type(model)):
        data = mark_sharded_rows(data)  # A user's own statistics might not add over the shards.
    inputs, options = (model, params, data, args), tuple(statics.items())
    with select_compile_options(data, inputs):
        result, flags = _RUNNERS[run_time](function, options, not is_traced(inputs), *inputs)
    raise_violations(flags, data)
    return result


NO_DATA = object()


def map_rows(method: Callable[..., Any], model: Model, params: PyTree, data: Data) -> Any:
    """Return the model's `method` of `params` and validated `data`: a value for each row."""
    padded = pad_data(model, data, params, is_reused=False)
    values = call(call_method, model, params, padded, method=method)
    return values if padded is data else remove_bucket_padding(padded, values)


def call_with_q[T](
    function: Callable[..., T], model: Model, params: PyTree, data: Any, q: Any, **statics: Any
) -> T:
    """Run `call`, with the user's `q`, validated and padded like `data`, after `data`."""
    q = model.check_q(q, data := validate_data(model, data))
    padded = pad_data(model, data, (params, q), is_reused=False)
    q = q if padded is data else pad_like(padded, q)
    return call(function, model, params, padded, q, may_pad=False, **statics)


def call_prepared[T](
    function: Callable[..., T],
    model: Model,
    params: PyTree,
    data: Any,
    *args: Any,
    may_pad: bool = True,
    run_time: RunTime = RunTime.NEGLIGIBLE,
    **options: Any,
) -> T:
    """Run `call`, with `model.prepare(data)` as the argument after `data`.

    Because the model is prepared outside `function`, an eager call reuses the programs that `fit`
    has compiled for it, and compiles no change of coordinates that the data do not need.
    """
    data = validate_data(model, data)
    params = validate_params(model, params, data)
    data = pad_data(model, data, (params, args)) if may_pad else data
    fixed = resolve_fixed(model, params, options["fixed"])
    with select_compile_options(data, model):
        prepared = prepare_model(model, data, fixed)
    options |= {"fixed": fixed, "may_pad": False, "run_time": run_time}
    return call(function, model, params, data, prepared, *args, **options)


def raise_for_impossible_step(model: Model, params: PyTree, data: Data) -> None:
    """Raise if a step of positive weight has probability zero. The arguments must be concrete."""
    if (steps := data.steps) is None or not model.defines(Prediction.score_samples):
        return
    scores = np.asarray(map_rows(Prediction.score_samples, model, params, data))
    if (impossible := (scores == -np.inf) & (np.asarray(data.row_weights) > 0)).any():
        row, seq_id = impossible.argmax(), np.asarray(steps.sequence_index)
        raise ValueError(
            f"step {row - np.argmax(seq_id == seq_id[row])} of sequence {seq_id[row]} has "
            "probability zero: no state that the chain can be in there emits it. Check the zeros "
            "in the parameters, or fit with a prior."
        )


def call_method(model: Model, *args: Any, method: Callable[..., Any]) -> Any:
    """Call the model's implementation of a protocol's `method`; a function to pass to `call`."""
    return require_method(model, method)(*args)


def _run[T](
    function: Callable[..., T],
    options: tuple[tuple[str, Any], ...],
    check: bool,
    model: Model,
    params: PyTree,
    data: Data | None,
    args: tuple[Any, ...],
) -> tuple[T, dict[str, Array]]:
    result = function(model, params, data, *args, **dict(options))
    return result, violations(model, params, data) if check else {}


_RUNNERS = {
    run_time: compiled(run_time=run_time, static_argnums=(0, 1, 2))(_run) for run_time in RunTime
}
