"""Three ways to take an E-step over one row's continuous latent vector, from its log-density f."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.algorithms.gaussian_fit import Ellipse, LogDensity, bound, fit_laplace, fit_variational
from jaxem.algorithms.gaussian_rows import Gaussians
from jaxem.core.user_functions import wrap_callable_fields
from jaxem.data.arrays import check_count
from jaxem.numerics import linalg, quadrature
from jaxem.numerics.linalg import matmul
from jaxem.numerics.quadrature import Rule
from jaxem.utils.struct import Struct, static

# The default number of nodes along each axis, by the number of axes.
_NODES = {1: 41, 2: 17, 3: 9, 4: 7, 5: 5}

_MAX_POINTS = 20_000

# The error on a Gaussian posterior of the rule against which another is checked, in nats per row.
_MAX_REFERENCE_ERROR = 1e-9


class Particles(Struct):
    """q(z_i) as weighted points.

    Attributes:
        points: Shape ``(n, m, k)``.
        weights: Shape ``(n, m)``, with rows that sum to 1.
        log_density: ln q at each point.
    """

    points: Array
    weights: Array
    log_density: Array

    @property
    def means(self) -> Array:
        """Return the weighted mean of each row's points, shape ``(n, k)``."""
        return matmul(self.weights[..., None, :], self.points)[..., 0, :]

    @property
    def covariances(self) -> Array:
        """Return the weighted covariance of each row's points, shape ``(n, k, k)``."""
        centred = self.points - self.means[..., None, :]
        return matmul((centred * self.weights[..., None]).mT, centred)


class Integrator(Struct, ABC):
    """A method of integration over the latent vector z of one row.

    In its methods, `f` is the row's log-joint as a function of z, `zero` is the origin of z, shape
    ``(k,)``, and `key` is the row's PRNG key.
    """

    figure: ClassVar[str]

    @abstractmethod
    def posterior(self, f: LogDensity, zero: Array, key: Any) -> Particles | Gaussians:
        """Return this integrator's approximation q to the posterior, which is ∝ exp f."""

    @abstractmethod
    def compute_log_integral(self, f: LogDensity, zero: Array, key: Any) -> Array:
        """Return ln ∫ exp f, or a lower bound or an estimate of it, as `figure` states."""

    @abstractmethod
    def size(self, k: int) -> int:
        """Return the number of points that an M-step averages over; raise if `k` is too large."""

    def build_reference_integrator(self, k: int) -> Self:
        """Return an integrator whose errors, given another key, are different and no larger."""
        return self

    def error(self, n_rows: Array) -> Array | float:
        """Return `Model.error` for data with an effective row count of `n_rows`."""
        return 1e-3

    def get_quadrature_rule(self, k: int, dtype: Any) -> Rule:
        """Return the quadrature rule for expectations under a Gaussian q in `k` dimensions."""
        return Variational().get_quadrature_rule(k, dtype)


class Quadrature(Integrator):
    """Adaptive Gauss-Hermite quadrature about each row's posterior (Naylor and Smith 1982).

    Args:
        n_nodes: The number of nodes on each axis. By default 41, 17, 9, 7 or 5, for 1 to 5
            dimensions.
        stretch: The scale of the nodes relative to the posterior's. Increase it to cover a second
            mode.
    """

    n_nodes: int | None = static(default=None)
    stretch: float = static(default=1.0)
    figure: ClassVar[str] = "likelihood"

    def __post_init__(self) -> None:
        if self.n_nodes is not None and check_count(self.n_nodes, "n_nodes", minimum=3) > 150:
            raise ValueError(f"n_nodes must be at most 150, but is {self.n_nodes}.")
        if not 0 < self.stretch < np.inf:
            raise ValueError(f"stretch must be a positive number, but is {self.stretch}.")

    def _count(self, k: int) -> int:
        return self.n_nodes or _NODES.get(k, 5)

    def size(self, k: int) -> int:
        if self._count(k) ** k > _MAX_POINTS or (self.n_nodes is None and k not in _NODES):
            raise ValueError(
                f"Quadrature in {k} dimensions needs {self._count(k)}^{k} points for each row, "
                "which is too many; use jaxem.Variational() or jaxem.MonteCarlo()."
            )
        return self._count(k) ** k

    def build_reference_integrator(self, k: int) -> Self:
        # The new nodes are slightly denser, and cover a much wider range.
        count = self._count(k)
        new_count = min(max(int(count * min(3, 6 ** (1 / k))), count + 1), 150)
        # A stretch s errs on a Gaussian by about ((s² − 1) / (s² + 1)) ** new_count.
        ratio = _MAX_REFERENCE_ERROR ** (1 / new_count)
        stretch = min((new_count / count) ** 0.5 / 1.1, ((1 + ratio) / (1 - ratio)) ** 0.5)
        return self.replace(n_nodes=new_count, stretch=self.stretch * stretch)

    def get_quadrature_rule(self, k: int, dtype: Any) -> Rule:
        return quadrature.build_hermite_rule(self._count(k), k, dtype)

    def _compute_importance_weights(self, f: LogDensity, zero: Array) -> tuple[Particles, Array]:
        rule, q = self.get_quadrature_rule(len(zero), zero.dtype), fit_laplace(f, zero)
        # The Laplace approximation fits a skewed posterior poorly, so adapt to its moments.
        whitened = lax.stop_gradient(_importance(f, q, rule)[0]).replace(
            points=jnp.asarray(rule.nodes)
        )
        covariance = 0.9 * whitened.covariances + 0.1 * np.eye(len(zero), dtype=zero.dtype)
        root = self.stretch * matmul(q.root, linalg.cholesky(covariance[None])[0][0])
        return _importance(f, Ellipse(q.transform_nodes(whitened.means[None])[0], root), rule)

    def posterior(self, f: LogDensity, zero: Array, key: Any) -> Particles:
        return self._compute_importance_weights(f, zero)[0]

    def compute_log_integral(self, f: LogDensity, zero: Array, key: Any) -> Array:
        return self._compute_importance_weights(f, zero)[1]


class Variational(Integrator):
    """The Gaussian q, with a full covariance, that has the highest ELBO.

    Args:
        n_points: The maximum number of points for expectations under q. They are Gauss-Hermite
            nodes if that allows 5 on each axis, and otherwise fixed random points. By default 31,
            225, 343 and 625 for 1 to 4 dimensions, and then the larger of 512 and 16 per dimension.
    """

    n_points: int | None = static(default=None)
    figure: ClassVar[str] = "bound"

    def __post_init__(self) -> None:
        if self.n_points is not None:
            check_count(self.n_points, "n_points", minimum=5)

    def size(self, k: int) -> int:
        count = self.n_points or {1: 31, 2: 225, 3: 343, 4: 625}.get(k, max(512, 16 * k))
        if count < 4 * k:
            raise ValueError(f"n_points is {count}, but {k} dimensions need at least {4 * k}.")
        return count

    def build_reference_integrator(self, k: int) -> Self:
        return self.replace(n_points=3 * self.size(k))

    def get_quadrature_rule(self, k: int, dtype: Any) -> Rule:
        if (per_axis := int((self.size(k) + 0.5) ** (1 / k))) >= 5:
            return quadrature.build_hermite_rule(min(per_axis, 150), k, dtype)
        return quadrature.build_antithetic_rule(self.size(k), k, dtype)

    def _fit_posterior(self, f: LogDensity, zero: Array) -> Ellipse:
        return fit_variational(
            f, fit_laplace(f, zero), self.get_quadrature_rule(len(zero), zero.dtype)
        )

    def posterior(self, f: LogDensity, zero: Array, key: Any) -> Gaussians:
        q = self._fit_posterior(f, zero)
        return Gaussians(q.mean, matmul(q.root, q.root.T))

    def compute_log_integral(self, f: LogDensity, zero: Array, key: Any) -> Array:
        return bound(
            f, self._fit_posterior(f, zero), self.get_quadrature_rule(len(zero), zero.dtype)
        )


class MonteCarlo(Integrator):
    """Draws from your sampler, or importance sampling around each row's mode.

    The likelihood is always estimated by importance sampling, from ``max(16 * n_draws, 1024)``
    draws.

    Args:
        n_draws: The number of draws for each row and EM step. Importance sampling needs at least 8,
            and its bias is proportional to ``1 / n_draws``.
        sampler: ``sampler(params, x_row, z, key)`` returns the next z of a Markov chain that
            converges to the posterior, or ignores z and draws from the posterior. Chains start at
            the mode.
        seed: The seed of the draws in the pure functions, such as `e_step`. The steps of a fit use
            the fit's key.
    """

    n_draws: int = static(default=64)
    sampler: Callable[..., Array] | None = None
    seed: Any = 0
    figure: ClassVar[str] = "estimate"

    def __post_init__(self) -> None:
        wrap_callable_fields(self, "sampler")
        check_count(self.n_draws, "n_draws", minimum=1 if self.sampler else 8)

    def size(self, k: int) -> int:
        return self.n_draws

    def error(self, n_rows: Array) -> Array:
        return (0.5 + 8 * lax.rsqrt(n_rows)) / self.n_draws**0.5

    def _compute_importance_weights(
        self, f: LogDensity, zero: Array, key: Array, count: int
    ) -> tuple[Particles, Array]:
        return _importance(
            f,
            fit_laplace(f, zero),
            quadrature.draw_defensive_rule(key, count, len(zero), zero.dtype),
        )

    def posterior(self, f: LogDensity, zero: Array, key: Any) -> Particles:
        return self._compute_importance_weights(f, zero, key, self.n_draws)[0]

    def compute_log_integral(self, f: LogDensity, zero: Array, key: Any) -> Array:
        return self._compute_importance_weights(f, zero, key, max(16 * self.n_draws, 1024))[1]

    def run_chain(
        self, step: Callable[[Array, Array], Array], z: Array, key: Array, skip: int
    ) -> Array:
        """Return `n_draws` states of the chain `step` from `z`, after discarding `skip` states."""

        def advance(z: Array, key: Any) -> tuple[Array, Array]:
            next_z = jnp.asarray(step(z, key), z.dtype)
            if next_z.size != z.size:
                raise ValueError(f"sampler must return z, of shape {z.shape}, not {next_z.shape}.")
            return next_z.reshape(z.shape), next_z.reshape(z.shape)

        points = lax.scan(advance, z, jax.random.split(key, skip + self.n_draws))[1]
        return lax.stop_gradient(points[skip:])


def as_particles(q: Gaussians, rule: Rule) -> Particles:
    """Return one row's Gaussian `q` as weighted points at the nodes of `rule`."""
    ellipse = Ellipse(q.means, linalg.cholesky(q.covariances[None])[0][0])
    log_density = rule.log_density - ellipse.log_volume
    return Particles(ellipse.transform_nodes(rule.nodes), jnp.asarray(rule.weights), log_density)


def _importance(f: LogDensity, q: Ellipse, rule: Rule) -> tuple[Particles, Array]:
    """Return the posterior at the nodes of `rule` under the proposal `q`, and ln ∫ exp f."""
    points = q.transform_nodes(rule.nodes)
    values = jax.vmap(f)(points)
    # In the tails, underflow or overflow may make the log-density infinite or NaN.
    is_finite = jnp.isfinite(lax.stop_gradient(values))
    points = jnp.where(is_finite[:, None], points, q.mean[None])
    values = jax.vmap(f)(points)
    log_weights = jnp.where(
        is_finite, values + (jnp.log(rule.weights) - rule.log_density), -jnp.inf
    )
    log_integral = jax.nn.logsumexp(log_weights) + q.log_volume
    return Particles(points, jax.nn.softmax(log_weights), values - log_integral), log_integral
