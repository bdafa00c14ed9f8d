"""Estimators for scikit-learn's pipelines and searches; install the `sklearn` extra.

They compute in the dtype of the data, regardless of JAX's x64 setting, and treat NaN as a missing
value. After `fit`, `model_` and `params_` can be passed to jaxem's functions, and `result_` is the
`FitResult`.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import NDArray
from sklearn import base
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxem
from jaxem.data.arrays import check_count
from jaxem.data.schema import Column, get_schema, set_result_schema, set_schema

__all__ = ["EMImputer", "FactorAnalysis", "GaussianMixture"]


class _Estimator(base.BaseEstimator):
    n_init: int | None
    weak_prior: bool
    tol: float | None
    max_iter: int
    random_state: Any

    _min_columns = 1

    def _model(self) -> jaxem.Model:
        raise NotImplementedError

    def fit(self, X: Any, y: Any = None) -> Self:
        """Maximise the likelihood of the observed values of `X`, and return `self`."""
        x = self._validate_rows(X, ensure_min_samples=2, ensure_min_features=self._min_columns)
        if self.n_init is not None:
            check_count(self.n_init, "n_init", minimum=1)
        with jax.enable_x64(x.dtype == np.float64):
            model, data = self._model(), self._build_data(x)
            model = jaxem.with_weak_prior(model, data) if self.weak_prior else model
            options: Any = {"n_restarts": self.n_init, "tol": self.tol, "max_iter": self.max_iter}
            result = jaxem.fit(model, data, key=self._key(), **options)
            self.model_, self.result_ = jax.device_get((model, result))
        set_schema(self.model_, get_schema(model))
        set_result_schema(self.result_._attach_captions(result._captions), get_schema(result))
        self.params_, self.n_iter_ = self.result_.params, int(self.result_.n_iter)
        self.converged_ = bool(self.result_.converged)
        return self

    def score_samples(self, X: Any) -> NDArray[Any]:
        """Return the log-density of each row of `X`, shape ``(n_samples,)``."""
        return self._call_on_new_rows(jaxem.score_samples, X)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log-density of the rows of `X`."""
        return float(self.score_samples(X).mean(dtype=np.float64))

    def bic(self, X: Any) -> float:
        """Return the Bayesian information criterion on `X`; lower is better."""
        return float(self._call_on_new_rows(jaxem.bic, X))

    def aic(self, X: Any) -> float:
        """Return the Akaike information criterion on `X`; lower is better."""
        return float(self._call_on_new_rows(jaxem.aic, X))

    def _validate_rows(self, X: Any, **options: Any) -> NDArray[Any]:
        dtypes = [np.float64, np.float32]
        return validate_data(self, X, dtype=dtypes, ensure_all_finite="allow-nan", **options)

    def _validate_new_rows(self, X: Any) -> NDArray[Any]:
        check_is_fitted(self, "params_")
        return self._validate_rows(X, reset=False)

    def _build_data(self, x: NDArray[Any]) -> jaxem.Data:
        names = tuple(map(Column, getattr(self, "feature_names_in_", ())))
        return jaxem.Data(x).replace_unchecked(_headers={"x": names} if names else {})

    def _call(self, function: Callable[..., Any], x: NDArray[Any]) -> NDArray[Any]:
        with jax.enable_x64(x.dtype == np.float64):
            return np.array(function(self.model_, self.params_, self._build_data(x)))

    def _call_on_new_rows(self, function: Callable[..., Any], X: Any) -> NDArray[Any]:
        return self._call(function, self._validate_new_rows(X))

    def _key(self) -> jax.Array:
        return jax.random.key(check_random_state(self.random_state).randint(2**31))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        if tags.transformer_tags is not None:
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class _Mixture(_Estimator):
    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        n_init: int | None = None,
        weak_prior: bool = False,
        tol: float | None = None,
        max_iter: int = 10_000,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.covariance_type = n_components, covariance_type
        self.n_init, self.weak_prior, self.random_state = n_init, weak_prior, random_state
        self.tol, self.max_iter = tol, max_iter

    def _model(self) -> jaxem.Mixture:
        name = "diagonal" if self.covariance_type == "diag" else self.covariance_type
        return jaxem.Mixture(jaxem.families.Gaussian(name), self.n_components)


class GaussianMixture(base.DensityMixin, _Mixture):
    """A Gaussian mixture, with `weights_`, `means_` and `covariances_` shaped as scikit-learn's.

    Args:
        n_components: The number of components.
        covariance_type: One of scikit-learn's four covariance types, or of mclust's 14.
        n_init: The number of restarts; by default, jaxem's search chooses the starts.
        weak_prior: Whether to fit under `jaxem.with_weak_prior`.
        tol: The tolerance on the remaining gain in the total objective, in nats; see `jaxem.fit`.
        max_iter: The maximum number of iterations of a run.
        random_state: The seed for initialisation and for `sample`.
    """

    score = _Estimator.score  # Overrides `DensityMixin.score`, which does nothing.

    def fit(self, X: Any, y: Any = None) -> Self:
        params = super().fit(X).params_
        self.weights_, self.means_ = params.weights, params.components.means
        covariances = params.components.covariances
        self.covariances_ = covariances[0] if self.covariance_type == "tied" else covariances
        return self

    def fit_predict(self, X: Any, y: Any = None) -> NDArray[Any]:
        """Fit to `X`, and return the most probable component of each row."""
        return self.fit(X).predict(X)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable component of each row of `X`, shape ``(n_samples,)``."""
        return self._call_on_new_rows(jaxem.predict, X)

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return the responsibilities for `X`, shape ``(n_samples, n_components)``."""
        return self._call_on_new_rows(jaxem.posterior, X)

    def sample(self, n_samples: int = 1) -> tuple[NDArray[Any], ...]:
        """Return `n_samples` random rows and their component labels."""
        check_is_fitted(self, "params_")
        with jax.enable_x64(self.means_.dtype == np.float64):
            samples = jaxem.sample(self.model_, self.params_, self._key(), n_samples)
            return tuple(map(np.array, samples))


class EMImputer(base.OneToOneFeatureMixin, base.TransformerMixin, _Mixture):
    """An imputer that replaces each missing value with its conditional mean given its row.

    It fits a Gaussian mixture, and takes the arguments of `GaussianMixture`.
    """

    def transform(self, X: Any) -> NDArray[Any]:
        """Return a copy of `X` with the missing values imputed."""
        missing = np.isnan(x := self._validate_new_rows(X))
        if not missing.any():
            return x.copy()
        return np.where(missing, self._call(jaxem.impute, x), x)


class FactorAnalysis(base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, _Estimator):
    """Factor analysis, with `components_`, `noise_variance_` and `mean_` as in scikit-learn.

    The arguments that are not listed here are as for `GaussianMixture`.

    Args:
        n_components: The number of factors, which must be less than the number of columns.
        noise: ``"diagonal"``, or ``"spherical"`` for probabilistic PCA.
        rotation: None, ``"varimax"`` or ``"promax"``.
    """

    _min_columns = 2

    def __init__(
        self,
        n_components: int = 1,
        *,
        noise: str = "diagonal",
        rotation: str | None = None,
        n_init: int | None = None,
        weak_prior: bool = False,
        tol: float | None = None,
        max_iter: int = 10_000,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.noise, self.rotation = n_components, noise, rotation
        self.n_init, self.weak_prior, self.random_state = n_init, weak_prior, random_state
        self.tol, self.max_iter = tol, max_iter

    def _model(self) -> jaxem.FactorAnalysis:
        if self.rotation not in (None, "varimax", "promax"):
            raise ValueError(f'rotation is {self.rotation!r}; choose None, "varimax" or "promax".')
        if check_count(self.n_components, "n_components", minimum=1) >= self.n_features_in_:
            raise ValueError(f"n_components must be below the {self.n_features_in_} columns of X.")
        return jaxem.FactorAnalysis(self.n_components, self.noise)

    def fit(self, X: Any, y: Any = None) -> Self:
        params = super().fit(X).params_
        loadings, self._turn = params.loadings, np.eye(self.n_components, dtype=params.mean.dtype)
        if self.rotation is not None:
            with jax.enable_x64(loadings.dtype == np.float64):
                rotated = jax.device_get(jaxem.rotate(params, self.rotation))
            loadings, self._turn = rotated.loadings, rotated.transform
        self.components_, self.mean_ = loadings.T, params.mean
        self.noise_variance_ = params.uniquenesses * np.ones_like(params.mean)
        self._n_features_out = self.n_components
        return self

    def transform(self, X: Any) -> NDArray[Any]:
        """Return the factor scores of `X`, shape ``(n_samples, n_components)``."""
        scores = self._call_on_new_rows(jaxem.predict, X)
        return scores @ self._turn.astype(scores.dtype)
