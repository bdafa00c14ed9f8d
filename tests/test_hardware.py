"""The choice between the layouts for a CPU and for an accelerator, and their agreement."""

import jax
import numpy as np
import pytest
from support import (
    assert_trees_close,
    em_step,
    get_batch_element,
    make_mixture_params,
    mixture,
    stack,
)

import jaxem
from jaxem.data.chunks import get_chunk_size
from jaxem.fitting.loop import get_batch_width
from jaxem.utils import hardware
from jaxem.utils.control import batched_map
from jaxem.utils.hardware import Hardware, get_hardware, select_hardware, use_hardware

ACCELERATOR = Hardware(is_accelerator=True)


def test_hardware_is_that_of_committed_arguments_or_else_of_the_default_device(monkeypatch):
    cpu, mock_gpu = jax.devices("cpu")[:2]
    monkeypatch.setattr(hardware, "_describe_device", lambda device: Hardware(device == mock_gpu))
    is_accelerator = select_hardware(lambda data: get_hardware().is_accelerator)
    x = np.ones((3, 1))
    assert not is_accelerator(x) and is_accelerator(jax.device_put(x, mock_gpu))
    assert is_accelerator(jaxem.Data(jax.device_put(x, mock_gpu)))
    with jax.default_device(mock_gpu):
        assert is_accelerator(x) and not is_accelerator(jax.device_put(x, cpu))


def test_jitted_function_is_traced_again_for_other_hardware():
    is_accelerator = jax.jit(lambda: get_hardware().is_accelerator)
    for expected in (True, False):
        with use_hardware(Hardware(expected)):
            assert is_accelerator() == expected


def test_vmapped_runs_share_the_working_memory_of_an_accelerator():
    with use_hardware(ACCELERATOR):
        sizes = batched_map(lambda _: get_chunk_size(1024), np.zeros(64), 64)
        assert 64 * sizes[0] == get_chunk_size(1024)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32])
def test_restarts_in_one_accelerator_batch_match_numpy(dtype):
    rng = np.random.default_rng(0)
    x, starts = rng.standard_normal((2000, 6)), rng.standard_normal((40, 3, 6)) / 2
    init, options = stack(list(map(make_mixture_params, starts))), {"tol": 0, "max_iter": 1}
    with use_hardware(ACCELERATOR):
        assert get_batch_width(jaxem.Data(x)) >= 1024
        result = jaxem.fit(mixture(3), x, init=init, n_restarts=40, method=jaxem.EM(), **options)
    for index in (0, 39):
        expected = em_step(get_batch_element(init, index), x)
        assert_trees_close(get_batch_element(result.restarts.params, index), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["tied", "diagonal", "spherical"])
@pytest.mark.parametrize("dtype", [np.float32])
def test_accelerator_e_step_matches_cpu_e_step(covariance, dtype):
    rng = np.random.default_rng(0)
    x, means = rng.standard_normal((2000, 6)), rng.standard_normal((3, 6)) / 2
    model, params = mixture(3, covariance), make_mixture_params(means, covariance=covariance)
    with use_hardware(ACCELERATOR._replace(batch_width=2**28)):  # Several chunks.
        actual = jaxem.em_step(model, params, x)
    with use_hardware(Hardware(False)):
        assert_trees_close(actual, jaxem.em_step(model, params, x), 1e-4)
