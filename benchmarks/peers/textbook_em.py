"""The baseline for first-call latency: textbook EM for a Gaussian mixture, with no safeguards."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

COMPONENT_COUNT = 3


def init_params(x, key):
    noise = jax.random.gumbel(key, (COMPONENT_COUNT, len(x)))

    def add_seed(index, state):
        distances, means = state
        seed = x[jnp.argmax(jnp.log(distances) + noise[index])]
        return jnp.minimum(distances, ((x - seed) ** 2).sum(1)), means.at[index].set(seed)

    state = jnp.full(len(x), 1e9), jnp.zeros((COMPONENT_COUNT, x.shape[1]))
    means = lax.fori_loop(0, COMPONENT_COUNT, add_seed, state)[1]
    covariances = jnp.tile(jnp.cov(x.T), (COMPONENT_COUNT, 1, 1))
    return jnp.full(COMPONENT_COUNT, 1 / COMPONENT_COUNT), means, covariances


def run_em_step(x, params):
    weights, means, covariances = params
    factors = jnp.linalg.cholesky(covariances)
    residuals = x.T[None] - means[:, :, None]
    constants = jnp.log(weights) - jnp.log(jnp.diagonal(factors, axis1=1, axis2=2)).sum(1)
    distances = (solve_triangular(factors, residuals, lower=True) ** 2).sum(1)
    log_joint = constants[:, None] - distances / 2
    log_densities = jax.nn.logsumexp(log_joint, 0)
    responsibilities = jnp.exp(log_joint - log_densities)
    counts = responsibilities.sum(1)
    weighted = residuals * responsibilities[:, None] / counts[:, None, None]
    shifts = weighted.sum(2)
    covariances = weighted @ residuals.mT - shifts[:, :, None] * shifts[:, None]
    return (counts / len(x), means + shifts, covariances), log_densities.sum()


def run_restart(x, key):
    def is_running(state):
        _, objective, previous, step = state
        return (step < 2) | ((objective - previous > 1e-4) & (step < 200))

    def advance(state):
        return *run_em_step(x, state[0]), state[1], state[3] + 1

    state = init_params(x, key), jnp.float32(0), jnp.float32(0), 0
    return lax.while_loop(is_running, advance, state)[:2]


@partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
def fit_restarts(x, key):
    return jax.vmap(run_restart, (None, 0))(x, jax.random.split(key, 64))
