"""Factor analysis and probabilistic PCA (Rubin and Thayer 1982; Tipping and Bishop 1999)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms.gaussian_rows import Gaussians, check_gaussians
from jaxem.algorithms.softmax import expectation
from jaxem.core.captions import Captions, label_axis
from jaxem.core.flags import Flags
from jaxem.core.geometry.base import Geometry, nest_violation
from jaxem.core.geometry.composite import CompositeGeometry
from jaxem.core.identification import Unidentified, mask_whole_leaves
from jaxem.core.inheritance import overrides_computation
from jaxem.core.masks import get_masks
from jaxem.core.model import Traits
from jaxem.core.params import Fixed
from jaxem.data.chunks import get_chunk_size, map_over_rows, sum_over_rows
from jaxem.data.container import Data
from jaxem.data.missing import branch_on_missing
from jaxem.data.subsamples import draw_weighted_subsample
from jaxem.families.covariance.matrices import LOG_ROOT_2PI
from jaxem.families.factor import orientation
from jaxem.families.factor.family import FactorAnalyzer
from jaxem.families.factor.kernels import FactorKernel
from jaxem.families.factor.params import FactorAnalyzerParams
from jaxem.families.factor.preconditioner import ShiftPreconditioner
from jaxem.families.regression.multivariate import solve_masked_change
from jaxem.models.factor import correlation
from jaxem.models.factor.correlation import decorrelate
from jaxem.models.factor.params import FactorParams
from jaxem.models.factor.summary import Scatter, summarize
from jaxem.models.mixture.base import MixtureStats
from jaxem.models.single import SingleComponent
from jaxem.numerics import linalg
from jaxem.priors import InverseGamma
from jaxem.utils.struct import internal, static


class FactorAnalysis(SingleComponent):
    """x = mean + Λz + noise, for q standard normal factors z.

    Its q, and its posterior, is a `Gaussians`. `predict` gives the factor scores.

    Args:
        n_factors: q, the number of factors.
        noise: ``"diagonal"``, or ``"spherical"`` for probabilistic PCA.
        prior: The prior on the uniquenesses.
        correlated: Whether the factors have a free correlation matrix. The data identify it only if
            enough loadings are fixed, as in ``fixed={"loadings": mask}``.
    """

    n_factors: int = static()
    noise: str = static(default="diagonal")
    prior: InverseGamma | None = None
    correlated: bool = static(default=False)
    preconditioner: ShiftPreconditioner | None = internal()

    params_type = FactorParams
    component_type = FactorAnalyzerParams
    traits = Traits(data_fields=frozenset(), has_real_latents=True, row_cost=64, min_starts=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.correlated and self.n_factors == 1:
            raise ValueError("One factor has no correlations; leave correlated out.")

    @property
    def geometry(self) -> Geometry:
        return _CorrelatedGeometry(self) if self.correlated else super().geometry

    @property
    def _component_names(self) -> dict[str, str]:
        names = {name: name for name in FactorParams.__match_args__}
        return names | {"mean": "means"}

    def get_components(self, params: FactorParams) -> FactorAnalyzerParams:
        return super().get_components(params.replace(correlations=None))

    def with_components(self, params: FactorParams | None, components: Any) -> FactorParams:
        correlations = None if params is None else params.correlations
        return super().with_components(params, components).replace(correlations=correlations)

    @property
    def family(self) -> FactorAnalyzer:
        return FactorAnalyzer(self.n_factors, self.noise, self.prior).replace(
            preconditioner=self.preconditioner
        )

    # E-step and M-step

    def e_step(self, params: FactorParams, data: Data) -> tuple[MixtureStats, Array]:
        stats, log_likelihood = super().e_step(decorrelate(params), data)
        return correlation.correlate_stats(params, stats), log_likelihood

    def _log_joint(self, params: FactorParams, data: Data) -> tuple[Callable[[Data], Array], int]:
        return super()._log_joint(decorrelate(params), data)

    def conditional_m_step(
        self, params: FactorParams, stats: MixtureStats, fixed: Fixed
    ) -> FactorParams:
        if get_masks(fixed):
            new_params = _regress_with_masks(params, stats, fixed)
            restated = self.restate(stats, params, new_params)
            new_params = super().conditional_m_step(
                new_params, restated, (*fixed, "mean", "loadings")
            )
        else:
            new_params = super().conditional_m_step(params, stats, fixed)
        if params.correlations is None or "correlations" in fixed:
            return new_params
        return new_params.replace(correlations=correlation.maximize_correlations(params, stats))

    def solves_masks(self, fixed: Fixed) -> bool:
        masks = get_masks(fixed)
        return "correlations" not in masks and all(mask.sources is None for mask in masks.values())

    def leap(
        self, params: FactorParams, new_params: FactorParams, stats: MixtureStats, fixed: Fixed
    ) -> tuple[FactorParams, Array] | None:
        return None if self.correlated else super().leap(params, new_params, stats, fixed)

    def _scale_label_step(
        self, params: FactorParams, new_params: FactorParams, stats: MixtureStats
    ) -> Array | None:
        if params.correlations is None:
            return super()._scale_label_step(params, new_params, stats)
        inverse = correlation.factorize(params.correlations)[1]
        change = linalg.sandwich(inverse, new_params.correlations - params.correlations)
        return jnp.sqrt(stats.counts[0] / 2) * change.ravel()

    def _compute_label_q(
        self, params: FactorParams, old_params: FactorParams, stats: MixtureStats
    ) -> Array:
        return jnp.asarray(correlation.compute_correlation_q(params, stats), stats.counts.dtype)

    def expected_stats(self, params: FactorParams, data: Data, q: Gaussians) -> MixtureStats:
        def term(kernel: FactorKernel, chunk: Data, q: Gaussians) -> MixtureStats:
            return MixtureStats(
                *kernel.compute_sums(kernel.compute_scores(q, chunk), chunk.weights[None])
            )

        stats = self._run_factor_pass(sum_over_rows, term, params, data, q)
        return correlation.correlate_stats(params, stats)

    def _run_factor_pass[T](
        self, row_combinator: Any, term: Callable[..., T], params: FactorParams, data: Data, *q: Any
    ) -> T:
        """Sum or map `term(kernel, chunk, *q_chunk)` over the rows, for independent factors."""
        q = tuple(correlation.transform_factors(params, part, to_independent=True) for part in q)

        def run(data: Data) -> T:
            kernel = self.family.kernel(self.get_components(decorrelate(params)), data)
            chunk_size = get_chunk_size(kernel.width * (self.n_factors if q else 1))
            return row_combinator(partial(term, kernel), data, chunk_size, *q)

        return branch_on_missing(run, data)

    def init(self, data: Data, key: Array) -> FactorParams:
        row_count = max(min(2**17 // data.x.shape[1], 512), 4 * self.n_factors + 8)
        sample = draw_weighted_subsample(
            data, row_count if data.missingness is None else 4 * row_count
        )
        params = self.with_components(None, self.family.start(sample, sample.weights[None], key))
        return self._with_identity(params)

    def _with_identity(self, params: FactorParams) -> FactorParams:
        """Return the parameters `params` of independent factors as parameters of this model."""
        identity = jnp.eye(self.n_factors, dtype=params.mean.dtype)
        return params.replace(correlations=identity) if self.correlated else params

    def conform(self, start: FactorParams, like: FactorParams) -> FactorParams:
        """Rotate `start` towards the pattern and the signs of the loadings of `like`."""
        standardized = start.loadings / jnp.sqrt(start.variances)[:, None]
        rotation = orientation.solve_procrustes(standardized[None], jnp.sign(like.loadings)[None])[
            0
        ]
        is_usable = jnp.isfinite(rotation).all() & jnp.any(like.loadings == 0)
        return start.replace(
            loadings=jnp.where(is_usable, linalg.matmul(start.loadings, rotation), start.loadings)
        )

    # The objective and its decomposition

    def posterior(self, params: FactorParams, data: Data) -> Gaussians:
        q = self._run_factor_pass(map_over_rows, _compute_posterior, params, data)
        return correlation.transform_factors(params, q, to_independent=False)

    def expected_log_joint(self, params: FactorParams, data: Data, q: Gaussians) -> Array:
        def term(kernel: FactorKernel, chunk: Data, q: Gaussians) -> Array:
            scores = kernel.compute_scores(q, chunk)
            traces = scores.basis.leverage[0].sum(axis=1) + linalg.diagonal(q.covariances).sum(
                axis=1
            )
            row_terms = kernel.at_means(scores)[0] - traces / 2 - self.n_factors * LOG_ROOT_2PI
            return expectation(
                chunk.weights, row_terms - correlation.compute_log_determinant(params)
            )

        return self._run_factor_pass(sum_over_rows, term, params, data, q)

    def entropy(self, data: Data, q: Gaussians) -> Array:
        return expectation(data.row_weights, q.compute_entropies())

    def kl(self, params: FactorParams, data: Data, q: Gaussians) -> Array:
        def term(kernel: FactorKernel, chunk: Data, q: Gaussians) -> Array:
            return expectation(chunk.weights, q.compute_kl(_compute_posterior(kernel, chunk)))

        return self._run_factor_pass(sum_over_rows, term, params, data, q)

    # Inference with fitted parameters

    def predict(self, params: FactorParams, data: Data) -> Array:
        means = self._run_factor_pass(
            map_over_rows, lambda *arguments: _compute_posterior(*arguments).means, params, data
        )
        return correlation.correlate_scores(params, means)

    def impute(self, params: FactorParams, data: Data) -> tuple[Array, Array]:
        return super().impute(decorrelate(params), data)

    def draw_missing(self, params: FactorParams, data: Data, key: Array) -> Array:
        return super().draw_missing(decorrelate(params), data, key)

    def condition(
        self, params: FactorParams, row: Data, kept: tuple[int, ...]
    ) -> tuple[Self, FactorParams]:
        model, conditional = super().condition(decorrelate(params), row, kept)
        return model.replace(correlated=False), conditional

    def sample_posterior(self, params: FactorParams, data: Data, keys: Array) -> Array:
        return self.posterior(params, data).draw(keys)

    def sample_given(
        self, params: FactorParams, key: Array, conditioning_data: Data
    ) -> tuple[Array, Array]:
        components, labels = (
            self.get_components(decorrelate(params)),
            jnp.zeros(conditioning_data.n_rows, int),
        )
        x, factors = self.family.sample_with_factors(components, key, labels)
        return x, correlation.correlate_scores(params, factors)

    # Checks

    def check_shapes(self, params: FactorParams, data: Data | None) -> None:
        noise, q = self.family.structure.shape, self.n_factors
        self._check_shapes(
            params, data, lambda d: ((d,), (d, q), noise(1, d)[1:], (q, q))[: 3 + self.correlated]
        )

    def check_data(self, data: Data) -> None:
        self.family.check_data(data)

    def check_q(self, q: Any, data: Data) -> Gaussians:
        return check_gaussians(q, data, self.n_factors)

    # Preprocessing and diagnostics

    def summarize(self, data: Data) -> Scatter | None:
        if self.preconditioner is None or overrides_computation(type(self)):
            return None
        return summarize(data, self.preconditioner.shift, self.n_factors)

    def reduce(self, data: Data) -> tuple[Data, ...] | None:
        is_far = self.preconditioner is None or np.any(
            self.preconditioner.shift**2 > 2500 * self.preconditioner.variances
        )
        return None if is_far else self._compress_patterns(data)

    def can_prepare(self, fixed: Fixed) -> bool:
        return "mean" not in get_masks(fixed)

    def n_symmetries(self, params: FactorParams, fixed: Fixed) -> int:
        return 0 if self.correlated else super().n_symmetries(params, fixed)

    def n_parameters(self, params: FactorParams, fixed: Fixed) -> Any:
        count = super().n_parameters(params, fixed)
        if not (self.correlated or "loadings" in get_masks(fixed)):
            return count
        return count - correlation.count_factor_transforms(params, fixed)

    def canonical(self, params: FactorParams) -> FactorParams:
        independent = self.replace(correlated=False).geometry
        return self._with_identity(independent.canonicalize(decorrelate(params)))

    def align(self, params: FactorParams, reference: FactorParams) -> FactorParams:
        independent = self.replace(correlated=False).geometry
        return self._with_identity(independent.align(decorrelate(params), decorrelate(reference)))

    def find_unidentified(
        self, params: FactorParams, data: Data, fixed: Fixed
    ) -> list[Unidentified]:
        reports = super().find_unidentified(params, data, fixed)
        if not (self.correlated or "loadings" in get_masks(fixed)):
            return reports
        is_free = correlation.count_factor_transforms(params, fixed) > 0
        names = ["loadings", "correlations"][: 1 + self.correlated]
        entries = {name: mask & is_free for name, mask in mask_whole_leaves(params, names).items()}
        reason = "too few loadings are fixed to determine the axes of the factors"
        return [*reports, Unidentified(reason, entries, jnp.zeros(data.x.shape[1], bool))]

    def is_singular(self, params: FactorParams, fixed: Fixed) -> None:
        return None  # A uniqueness of zero is a Heywood case.

    def captions(self, params: FactorParams, data: Data) -> Captions:
        return super().captions(params, data) | {"flags.at_bound": label_axis(0, data.names())}

    def flags(self, params: FactorParams, data: Data, fixed: Fixed) -> Flags:
        components = self.get_components(self.geometry.to_internal(params))
        floored = self.family.find_floored(components)[0]
        constant = None if self.preconditioner is None else self.preconditioner.constant
        return Flags(at_bound=floored, constant_columns=constant)


class _CorrelatedGeometry(CompositeGeometry):
    """The space of the parameters of independent factors, and of the correlations."""

    def __init__(self, model: FactorAnalysis) -> None:
        super().__init__([model.replace(correlated=False).geometry, correlation.Correlations()])

    def split(self, tree: FactorParams) -> list[Any]:
        return [tree.replace(correlations=None), tree.correlations]

    def join(self, template: FactorParams, subtrees: Sequence[Any]) -> FactorParams:
        return subtrees[0].replace(correlations=subtrees[1])

    def split_fixed(self, fixed: Fixed) -> list[Fixed]:
        return [fixed, ()]

    def describe_violation(self, part_index: int, message: str) -> str:
        return nest_violation("correlations", message) if part_index else message


def _regress_with_masks(params: FactorParams, stats: MixtureStats, fixed: Fixed) -> FactorParams:
    """Return `params` with each column regressed on the factors whose loadings are not fixed."""
    masks, (d, q) = get_masks(fixed), params.loadings.shape
    is_fixed = np.hstack(
        [
            masks[name].is_fixed.reshape(d, width)
            if name in masks
            else np.full((d, width), name in fixed)
            for name, width in (("mean", 1), ("loadings", q))
        ]
    )
    change = solve_masked_change(
        stats.components.factors[0], stats.components.cross[0].T, ~is_fixed
    )
    change *= jnp.sqrt(params.uniquenesses).reshape(-1, 1)
    return params.replace(mean=params.mean + change[:, 0], loadings=params.loadings + change[:, 1:])


def _compute_posterior(kernel: FactorKernel, chunk: Data) -> Gaussians:
    scores = kernel.compute_features(chunk)
    means, covariances = scores.means[0].T, scores.basis.covariances[0]
    return Gaussians(means, jnp.broadcast_to(covariances, (len(means), *covariances.shape[1:])))
