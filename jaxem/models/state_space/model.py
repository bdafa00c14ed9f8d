"""Linear-Gaussian state-space models, by the EM of Shumway and Stoffer (1982)."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.algorithms import gaussian_chain
from jaxem.algorithms.gaussian_chain import GaussianChain
from jaxem.algorithms.softmax import expectation
from jaxem.core.captions import Captions, label_columns, nest_captions
from jaxem.core.flags import Flags
from jaxem.core.identification import Unidentified
from jaxem.core.inheritance import overrides_any_member
from jaxem.core.masks import get_masks
from jaxem.core.newton.summed import maximize_summed_q
from jaxem.core.params import Fixed, cast, get_free_leaves, get_named_leaves
from jaxem.data.container import Data
from jaxem.data.missing import branch_on_missing
from jaxem.data.sequences import as_rows
from jaxem.data.subsamples import subsample_windows
from jaxem.families.base import check_shape
from jaxem.families.coverage import Coverage
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.kernels import precondition_chunk
from jaxem.families.gaussian.prior import build_weak_noise_prior, compute_difference_variances
from jaxem.families.regression import multivariate
from jaxem.families.regression.design import check_covariate_rank
from jaxem.models.sequence import as_sequence, with_unit_weights
from jaxem.models.state_space import params as ssm_params
from jaxem.models.state_space.base import StateSpace
from jaxem.models.state_space.params import (
    PARTS,
    REQUIRED,
    SSMParams,
    Values,
    build_regression,
    split_regression,
)
from jaxem.models.state_space.starts import (
    draw_initial_values,
    estimate_state_variances,
    estimate_subspace_states,
    has_many_sequences,
)
from jaxem.models.state_space.stationary import compute_log_spectral_radius
from jaxem.models.state_space.system import GaussianForecast, Sums, System, can_share_covariances
from jaxem.numerics.linalg import matmul, sandwich
from jaxem.utils.control import batched_map

_STABILITY_MESSAGE = (
    "a stationary state needs a transitions.matrix with all eigenvalues inside the unit circle"
)


class LinearGaussianSSM(StateSpace):
    """z_t = A z_t−1 + B u_t + c + N(0, Q) and x_t = C z_t + D u_t + b + N(0, R), given inputs u.

    Its parameters are `SSMParams`. Its posterior, and any q, is a `GaussianChain`.

    Args:
        state_dim: The length of z.
        transition_noise: The structure of Q: ``"full"``, ``"diagonal"`` or ``"spherical"``.
        emission_noise: The structure of R, with the same options.
        known: Values that are part of the model and not among its parameters, by names such as
            ``"transitions.matrix"``. None omits an offset or inputs from random initialisation.
        transition_prior: The prior on Q.
        emission_prior: The prior on R.
        initial_distribution: ``"free"``, or ``"stationary"`` for the distribution to which the
            state converges at inputs of zero. The parameters then have no initial values.
    """

    @classmethod
    def local_level(cls, initial_mean: Any = None, initial_variance: Any = None) -> Self:
        """Return the model of a univariate random walk observed with noise.

        Its parameters are the transition and emission variances.

        Args:
            initial_mean: The mean of the first state; estimated if None.
            initial_variance: The variance of the first state; a large value makes it diffuse.
        """
        known: Values = {"transitions.matrix": [[1.0]], "emissions.matrix": [[1.0]]}
        known |= dict.fromkeys(["emissions.offset", "transitions.offset", "transitions.inputs"])
        if initial_mean is not None:
            known["initial.mean"] = [initial_mean]
        if initial_variance is not None:
            known["initial.covariance"] = [[initial_variance]]
        return cls(1, known=known)

    def _build_system(self, params: SSMParams) -> System:
        values = self.compute_values(params)
        return System(values, self.get_noise_models(values), self.centre)

    # E-step and M-step

    def e_step(self, params: SSMParams, data: Data) -> tuple[dict[str, Sums], Array]:
        return branch_on_missing(self._build_system(params).e_step, data)

    def expected_stats(self, params: SSMParams, data: Data, q: GaussianChain) -> dict[str, Sums]:
        system, centred_q = self._build_system(params), q.replace(means=jnp.zeros_like(q.means))
        return branch_on_missing(lambda data: system.compute_sums(data, q.means, centred_q), data)

    def m_step(self, params: SSMParams, stats: dict[str, Sums]) -> SSMParams:
        return self.conditional_m_step(params, stats, ())

    def conditional_m_step(
        self, params: SSMParams, stats: dict[str, Sums], fixed: Fixed
    ) -> SSMParams:
        values, free = self.compute_values(params), get_named_leaves(params).keys() - set(fixed)
        noises, regressions, scatters = self.get_noise_models(values), {}, {}
        for part in PARTS:
            old_regression, part_stats = build_regression(values, part), stats[part].stats
            change = self._solve_coefficient_change(values, part, part_stats, free, fixed)
            centred = self._to_centre(values, part, change)
            scatters[part] = (
                multivariate.compute_residual_scatter(noises[part], part_stats, centred),
                stats[part].counts,
            )
            regressions[part] = old_regression.replace(
                coefficients=old_regression.coefficients + change
            )
        if "initial.covariance" not in values:
            scatters["transitions"] = jax.tree.map(jnp.add, scatters["initial"], scatters[PARTS[1]])
        new_values: Values = {}
        for part, regression in regressions.items():
            if f"{part}.covariance" in free:
                scatter, counts = scatters[part]
                covariances = multivariate.maximize_covariances(
                    noises[part], self._priors[part], regression, counts, scatter
                )
                regression = regression.replace(covariances=covariances)
            new_values |= split_regression(values, part, regression)
        new_params = SSMParams.of(
            get_named_leaves(params) | {name: new_values[name] for name in free}
        )
        return (
            self._maximize_stationary(params, new_params, stats, fixed)
            if self.is_stationary
            else new_params
        )

    def _maximize_stationary(
        self, params: SSMParams, guess: SSMParams, stats: dict[str, Sums], fixed: Fixed
    ) -> SSMParams:
        """Return `guess` with the transitions that maximise Q, including its initial term."""
        if not any(name.startswith("transitions") for name in get_free_leaves(params, fixed)):
            return guess

        def compute_objective(new_params: SSMParams) -> Array:
            return self.compute_q(new_params, params, stats, PARTS[:2]) + self.log_prior(new_params)

        names = {
            *fixed,
            *(name for name in get_named_leaves(params) if name.startswith("emissions")),
        }
        starts = guess.replace(transitions=params.transitions), guess
        return maximize_summed_q(
            compute_objective, self, starts, tuple(sorted(names)), stats["emissions"].counts[0]
        )

    def solves_masks(self, fixed: Fixed) -> bool:
        """Return whether every mask is on an equation whose rows are separate regressions."""
        is_separable = {
            "emissions": self.emission_noise != "full",
            "transitions": self.transition_noise != "full" and not self.is_stationary,
        }
        return all(
            is_separable.get(name.partition(".")[0]) and mask.sources is None
            for name, mask in get_masks(fixed).items()
        )

    def _solve_coefficient_change(
        self, values: Values, part: str, stats: Any, free: set[str], fixed: Fixed
    ) -> Array:
        """Return the least-squares change in the `free` coefficient blocks of `part`."""
        is_free = ssm_params.broadcast_over_blocks(values, part, lambda name: name in free)
        if not is_free.any():
            return jnp.zeros_like(stats.cross)
        if (is_fixed := ssm_params.find_fixed_coefficients(values, part, fixed)).any():
            # A model with masks is not prepared, so the covariates are not centred.
            is_free = is_free[None] & ~is_fixed
            return multivariate.solve_masked_change(stats.gram[0], stats.cross[0], is_free)[None]
        identity = jnp.eye(len(is_free), dtype=stats.gram.dtype)[None]
        centring = self._to_centre(values, part, identity)
        # With a free offset, solve for centred covariates, which is better conditioned.
        basis = (identity if is_free[0] else centring)[:, is_free]
        change = multivariate.solve_coefficient_change(
            sandwich(basis, stats.gram), matmul(stats.cross, basis.mT)
        )
        return matmul(change, (2 * identity - centring if is_free[0] else identity)[:, is_free])

    def restate(
        self, stats: dict[str, Sums], params: SSMParams, new_params: SSMParams
    ) -> dict[str, Sums]:
        old_and_new = self.compute_values(params), self.compute_values(new_params)

        def recenter_part(part: str) -> Sums:
            regressions = (self._centred(values, part) for values in old_and_new)
            recentred = multivariate.restate(
                self.get_noise_models(old_and_new[0])[part], stats[part].stats, *regressions
            )
            return Sums(stats[part].counts, recentred)

        return {part: recenter_part(part) for part in stats}

    def init(self, data: Data, key: Array) -> SSMParams:
        self._check_shapes({n: v for n, v in self.known.items() if v is not None}, data)
        converted = self._get_known_values(data.x.dtype)
        known = {name: converted.get(name) for name in self.known}
        preconditioned = data.replace_unchecked(
            x=jnp.where(jnp.isnan(data.x), jnp.nan, precondition_chunk(data, self.preconditioner).T)
        )
        structures = (
            Gaussian(self.transition_noise).structure,
            Gaussian(self.emission_noise).structure,
        )
        values = draw_initial_values(key, preconditioned, self.state_dim, known, structures)
        values = {name: value for name, value in values.items() if name not in known}
        if self.is_stationary:
            values = {
                name: value for name, value in values.items() if not name.startswith("initial")
            }
        params = SSMParams.of(values)
        if "emissions.matrix" in known:
            return params
        sample = subsample_windows(data, 8192)
        q = estimate_subspace_states(key, sample, self.state_dim)
        return self.m_step(params, self.expected_stats(params, sample, q))

    # The objective and its decomposition

    def log_prior(self, params: SSMParams) -> Array | float:
        noises = self.get_noise_models(values := self.compute_values(params))
        return sum(
            multivariate.log_prior(noises[p], self._priors[p], build_regression(values, p))
            for p in PARTS[1:]
        )

    def with_weak_prior(self, data: Data) -> Self:
        known = self._get_known_values(data.x.dtype)
        compute_column_scales = compute_difference_variances(data)
        # The scale of the state is arbitrary unless C is known.
        state_scales = jnp.ones(self.state_dim, compute_column_scales.dtype)
        if (c := known.get("emissions.matrix")) is not None:
            state_scales = estimate_state_variances(
                known.get("transitions.matrix", jnp.diag(state_scales)), c, compute_column_scales
            )
        transitions, emissions = (
            None if f"{part}.covariance" in known else build_weak_noise_prior(variances)
            for part, variances in zip(
                PARTS[1:], (state_scales, compute_column_scales), strict=True
            )
        )
        return self.replace(transition_prior=transitions, emission_prior=emissions)

    def log_likelihood(self, params: SSMParams, data: Data) -> Array:
        return expectation(data.row_weights, self._scores(params, data))

    def _scores(self, params: SSMParams, data: Data) -> Array:
        system = self._build_system(params)
        return branch_on_missing(lambda data: system.filter(data)[1].scores, data)

    def q_function(self, params: SSMParams, old_params: SSMParams, data: Data) -> Array:
        return self.compute_q(params, old_params, self.e_step(old_params, data)[0])

    def compute_q(
        self, params: SSMParams, old_params: SSMParams, stats: dict[str, Sums], parts: Any = PARTS
    ) -> Array:
        """Return the terms of Q for the equations `parts`, from the `stats` at `old_params`."""
        new_values, old_values = self.compute_values(params), self.compute_values(old_params)
        terms = [
            multivariate.expected_log_density(
                self.get_noise_models(new_values)[part],
                self._centred(new_values, part),
                self._centred(old_values, part),
                *stats[part],
            )
            for part in parts
        ]
        return jnp.stack(terms).sum()

    def posterior(self, params: SSMParams, data: Data) -> GaussianChain:
        def mask_padding(leaf: Array) -> Array:
            leaf = jnp.tile(leaf, (data.n_rows // len(leaf), *[1] * (leaf.ndim - 1)))
            return jnp.where(is_step.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, 0)

        def run(data: Data) -> GaussianChain:
            path, filtered = system.filter(data)
            q = system.smooth(filtered, data)
            q = q.replace(means=path + q.means, filtered_means=path + q.filtered_means)
            return jax.tree.map(mask_padding, q)

        system, is_step = self._build_system(params), data.sequence_steps.position >= 0
        return branch_on_missing(run, data)

    def expected_log_joint(self, params: SSMParams, data: Data, q: GaussianChain) -> Array:
        state_term = self.compute_q(params, params, self.expected_stats(params, data, q), PARTS[:2])
        system = self._build_system(params)
        return state_term + branch_on_missing(
            lambda data: system.compute_expected_log_emissions(data, q), data
        )

    def entropy(self, data: Data, q: GaussianChain) -> Array:
        return gaussian_chain.entropy(q, data)

    def kl(self, params: SSMParams, data: Data, q: GaussianChain) -> Array:
        return gaussian_chain.kl(q, self.posterior(params, data), data)

    # Inference with fitted parameters

    def score_samples(self, params: SSMParams, data: Data) -> Array:
        return self._scores(params, with_unit_weights(data))

    def predict(self, params: SSMParams, data: Data) -> Array:
        return self.posterior(params, data).means

    def sample_posterior(self, params: SSMParams, data: Data, keys: Array) -> Array:
        q, is_step = self.posterior(params, data), data.sequence_steps.position >= 0
        roots = q.factorize_covariances(is_step)[0] * is_step[:, None, None]
        batch_size = max(2**20 // q.means.size, 1)
        return batched_map(
            lambda key: gaussian_chain.draw(q, roots, key, data.sequence_steps), keys, batch_size
        )

    def sample_given(
        self, params: SSMParams, key: Array, conditioning_data: Data
    ) -> tuple[Array, Array]:
        self._check_inputs(self.compute_values(params), conditioning_data)
        return self._build_system(params).sample(key, as_sequence(conditioning_data))

    def forecast(self, params: SSMParams, data: Data, future: Data) -> GaussianForecast:
        def get_final_states(data: Data) -> tuple[Array, Array]:
            path, filtered = system.filter(data)
            means = jnp.where(
                last_indices[:, None] < 0, jnp.nan, (path + filtered.means)[last_indices]
            )
            return means, filtered.backward[last_indices % len(filtered.backward), 0]

        system, last_indices = self._build_system(params), data.sequence_steps.ends
        return system.forecast(*branch_on_missing(get_final_states, data), future)

    def impute(self, params: SSMParams, data: Data) -> tuple[Array, Array]:
        return self._build_system(params).impute(data, self.posterior(params, data))

    def draw_missing(self, params: SSMParams, data: Data, key: Array) -> Array:
        keys = jax.random.split(key)
        states = self.sample_posterior(params, data, keys[:1])[0]
        return self._build_system(params).draw_missing(data, states, keys[1])

    def n_parameters(self, params: SSMParams, fixed: Fixed) -> Array:
        """Return the number of identifiable parameters, excluding changes of the state's basis."""
        values, fixed_names = self.compute_values(params), (*fixed, *self.known)
        redundant = ssm_params.count_redundant_parameters(
            values, fixed_names, get_masks(fixed), self.transition_noise
        )
        return super().n_parameters(params, fixed) - redundant

    # The stopping rule

    def scaled_step(
        self, params: SSMParams, new_params: SSMParams, stats: dict[str, Sums]
    ) -> Array:
        old, new = self.compute_values(params), self.compute_values(new_params)
        steps = [
            multivariate.scaled_step(
                noise,
                self._centred(old, part),
                self._centred(new, part),
                stats[part].counts,
                multivariate.factor_gram(stats[part].stats.gram).root,
            )
            for part, noise in self.get_noise_models(old).items()
        ]
        return jnp.hstack(steps)[0]

    def estimate_offset_speed(self, params: SSMParams, data: Data, fixed: Fixed) -> Array:
        """Return about 1 − r, where r is EM's convergence rate for the emission offset.

        The complete data determine the offset to within the emission noise. The observed data
        separate it from the state only through the state's reversion to zero, which is slow when A
        has an eigenvalue near the unit circle.
        """
        free, system = get_named_leaves(params).keys() - set(fixed), self._build_system(params)
        if not {"emissions.offset", "transitions.matrix"} <= free:
            return jnp.ones((), data.x.dtype)
        signal = system.factor.whiten(matmul(system.loadings, system.root("transitions"))[None])
        decay = jnp.abs(compute_log_spectral_radius(system.dynamics))
        max_length = (data.sequence_steps.position.max() + 1).astype(decay.dtype)
        return jnp.clip(decay, 1 / max_length, 1) ** 2 / (1 + jnp.sum(signal**2))

    # Checks

    def n_codes(self, n_columns: int) -> Sequence[int | None]:
        return [0] * n_columns

    def preprocess_data(self, data: Data) -> Data:
        check_covariate_rank(data := super().preprocess_data(data))
        return data

    def check_shapes(self, params: SSMParams, data: Data | None) -> None:
        if not isinstance(params, SSMParams):
            raise TypeError(f"The parameters must be SSMParams, not {type(params).__name__}.")
        if not (values := get_named_leaves(params)):
            raise ValueError("The parameters are empty; move at least one value there from known.")
        if duplicates := sorted(values.keys() & self.known.keys()):
            raise ValueError(
                f"The model knows {', '.join(duplicates)}; leave that out of the parameters."
            )
        if self.is_stationary:
            if any(name.startswith("initial") for name in values):
                raise ValueError("The initial distribution is stationary; give Initial() for it.")
            values["initial.mean"] = np.zeros(self.state_dim)
        values |= {name: value for name, value in self.known.items() if value is not None}
        if missing := [name for name in REQUIRED if name not in values]:
            raise ValueError(f"The parameters lack {', '.join(missing)}.")
        self._check_shapes(values, data)
        if data is not None:
            self._check_inputs(values, data)

    def _check_shapes(self, values: Values, data: Data | None) -> None:
        k = self.state_dim
        d = (*np.shape(values["emissions.matrix"]), 1)[0] if data is None else data.x.shape[1]
        structures = "full", self.transition_noise, self.emission_noise
        for name, value in values.items():
            part, _, kind = name.partition(".")
            size, structure = d if part == "emissions" else k, structures[PARTS.index(part)]
            expected = {
                "matrix": (size, k),
                "covariance": Gaussian(structure).structure.shape(1, size)[1:],
                "inputs": (size, (1, *np.shape(value))[-1]),
            }
            check_shape(name, value, expected.get(kind, (size,)))

    def _check_inputs(self, values: Values, data: Data) -> None:
        widths = {np.shape(value)[1] for name, value in values.items() if "inputs" in name} or {0}
        if widths != {p := 0 if data.covariates is None else data.covariates.shape[1]}:
            raise ValueError(
                f"The data have {p} covariates but the inputs take {max(widths - {p})}."
            )

    def violations(self, params: SSMParams) -> dict[str, Array]:
        violations = super().violations(params)
        if self.is_stationary:
            violations[_STABILITY_MESSAGE] = jnp.isnan(
                self.compute_values(params)["initial.covariance"]
            ).any()
        return violations

    def data_violations(self, data: Data) -> dict[str, Array]:
        states = jnp.zeros((1, self.state_dim), data.x.dtype)
        transition_violations = multivariate.find_noise_violations(
            Gaussian(self.transition_noise), self.transition_prior, states
        )
        emission_violations = multivariate.find_noise_violations(
            Gaussian(self.emission_noise), self.emission_prior, data.x
        )
        if self.is_stationary and (matrix := self.known.get("transitions.matrix")) is not None:
            log_radius = compute_log_spectral_radius(jnp.asarray(matrix, data.x.dtype))
            emission_violations[_STABILITY_MESSAGE] = log_radius >= 0
        return {
            f"{message} (transition_prior)": violated
            for message, violated in transition_violations.items()
        } | emission_violations

    def check_q(self, q: Any, data: Data) -> GaussianChain:
        if not isinstance(q[0] if isinstance(q, list) else q, GaussianChain):
            raise TypeError(f"q must be a GaussianChain, not {type(q).__name__}.")
        q = as_rows(data, q)
        check_shape("q.means", q.means, (data.n_rows, self.state_dim))
        return cast(q, data.x.dtype)

    # Diagnostics

    def collapsed(self, params: SSMParams, fixed: Fixed) -> Array:
        """Return whether the emission noise covariance R has collapsed.

        A singular full R is allowed as long as R + C Q Cᵀ is not singular.
        """
        if "emissions.covariance" in (*fixed, *self.known):
            return jnp.array(False)
        values = self.compute_values(params)
        noise = self.get_noise_models(values)["emissions"]
        noise_params = build_regression(values, "emissions").noise
        if self.emission_noise != "full":
            return noise.geometry.is_singular(noise_params, ())
        projected_root = matmul(
            values["emissions.matrix"], self._build_system(params).root("transitions")
        )
        total_noise = noise_params.replace(
            covariances=noise_params.covariances + matmul(projected_root, projected_root.T)[None]
        )
        return noise.geometry.is_singular(noise_params, ()) & noise.geometry.is_singular(
            total_noise, ()
        )

    def captions(self, params: SSMParams, data: Data) -> Captions:
        return nest_captions("emissions", label_columns(params.emissions, data.names(), axis=0))

    def flags(self, params: SSMParams, data: Data, fixed: Fixed) -> Flags:
        """Return flags whose `at_bound` covers the initial, transition and emission noise."""
        bounds = get_named_leaves(
            self.geometry.find_active_bounds(self.geometry.to_internal(params))
        )
        at_bound = [bounds.get(f"{part}.covariance", np.False_).any() for part in PARTS]
        flags = Flags(at_bound=jnp.stack(at_bound))
        if self.preconditioner is None:
            return flags
        preconditioner = self.preconditioner
        return flags.replace(
            constant_columns=preconditioner.constant,
            unresolved=preconditioner.unresolved,
            rank=preconditioner.rank,
        )

    def can_pad(self, data: Data) -> bool:
        if data.sequence_steps.count > 1 and not has_many_sequences(data, self.state_dim):
            return False  # Added empty sequences would count towards `has_many_sequences`.
        # Padding would prevent sequences from sharing their covariances.
        return not (can_share_covariances(data) or overrides_any_member(type(self)))

    def find_unidentified(self, params: SSMParams, data: Data, fixed: Fixed) -> list[Unidentified]:
        if data.missingness is None or self.emission_prior is not None:
            return []
        leaves = {
            name: leaf[None]
            for name, leaf in get_free_leaves(params, fixed).items()
            if name.startswith("emissions.")
        }
        covariance_name = "emissions.covariance"
        coefficient_count = sum(
            leaf[0, 0].size for name, leaf in leaves.items() if name != covariance_name
        )
        coverage = Coverage(
            data, None, leaves, covariance_name if self.emission_noise == "full" else None
        )
        return [report.drop_component_axis() for report in coverage.report(coefficient_count)]
