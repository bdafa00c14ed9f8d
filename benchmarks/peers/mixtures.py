"""One adapter per library. Each imports its library only when called.

An adapter takes the covariance structure, the data and the starts. It returns ``run(steps)``,
which does that many EM iterations from every start and returns the fitted means as one array.
Regularisation and early stopping are off everywhere, so all of them do the same arithmetic.
"""

import ctypes
import logging
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np

PEER_NAMES = {"full": "full", "diagonal": "diag", "tied": "tied"}


def jaxem(covariance, x, weights, means, covariances):
    import jax

    import jaxem as em

    model = em.Mixture(em.families.Gaussian(covariance), means.shape[1])
    starts = em.MixtureParams(weights, em.families.GaussianParams(means, covariances))
    first = jax.tree.map(lambda leaf: leaf[0], starts)

    def run(steps):
        options = {"method": em.EM(), "tol": 0, "max_iter": steps}
        if len(means) == 1:
            return np.asarray(em.fit(model, x, init=first, **options).params.components.means)[None]
        result = em.fit(model, x, init=starts, n_restarts=len(means), **options)
        return np.asarray(result.restarts.params.components.means)

    return run


def scikit_learn(covariance, x, weights, means, covariances):
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    warnings.simplefilter("ignore", ConvergenceWarning)
    precisions = 1 / covariances if covariance == "diagonal" else np.linalg.inv(covariances)
    precisions = precisions[:, 0] if covariance == "tied" else precisions

    def fit_one(steps, weights, means, precisions):
        mixture = GaussianMixture(
            len(means),
            covariance_type=PEER_NAMES[covariance],
            tol=0,
            reg_covar=0,
            max_iter=steps,
            init_params="random_from_data",
            weights_init=weights,
            means_init=means,
            precisions_init=precisions,
        )
        return mixture.fit(x).means_

    return _in_turn(fit_one, weights, means, precisions)


def gmmx(covariance, x, weights, means, covariances):
    import jax
    from gmmx import EMFitter, GaussianMixtureModelJax

    def fit_one(steps, x, weights, means, covariances):
        start = GaussianMixtureModelJax.from_squeezed(
            means, covariances, weights, PEER_NAMES[covariance]
        )
        return EMFitter(steps, tol=0.0, reg_covar=0.0).fit(x, start).gmm.means[0, :, :, 0]

    x = jax.device_put(x)
    if len(means) == 1:
        compiled = jax.jit(fit_one, static_argnums=0)
        return _in_turn(
            lambda steps, *start: compiled(steps, x, *start), weights, means, covariances
        )
    batched = jax.jit(jax.vmap(fit_one, (None, None, 0, 0, 0)), static_argnums=0)
    return lambda steps: np.asarray(batched(steps, x, weights, means, covariances))


def torchgmm(covariance, x, weights, means, covariances):
    # Its estimator takes no starting covariances and spends two passes on each iteration, so
    # this drives the training module underneath, at one pass an iteration.
    import torch
    from torchgmm.base.data import DataLoader, collate_tensor, dataset_from_tensors
    from torchgmm.bayes.core import cholesky_precision
    from torchgmm.bayes.gmm import GaussianMixture, GaussianMixtureModel, GaussianMixtureModelConfig
    from torchgmm.bayes.gmm.lightning_module import GaussianMixtureLightningModule

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    x, kind = torch.from_numpy(x), PEER_NAMES[covariance]
    torch.set_default_dtype(x.dtype)
    loader = DataLoader(dataset_from_tensors(x), batch_size=len(x), collate_fn=collate_tensor)

    def fit_one(steps, weights, means, covariances):
        model = GaussianMixtureModel(GaussianMixtureModelConfig(*means.shape, kind))
        model.component_probs.copy_(weights)
        model.means.copy_(means)
        model.precisions_cholesky.copy_(cholesky_precision(covariances, kind))
        trainer = GaussianMixture().trainer(
            max_epochs=steps, enable_progress_bar=False, precision=8 * x.element_size()
        )
        trainer.fit(GaussianMixtureLightningModule(model, 0, 0, False), loader)
        return model.means.numpy()

    return _in_turn(fit_one, *map(torch.from_numpy, (weights, means, covariances)))


def pomegranate(covariance, x, weights, means, covariances):
    import torch
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    x, kind = torch.from_numpy(x), PEER_NAMES[covariance]

    def fit_one(steps, weights, means, covariances):
        normals = [
            Normal(mean.clone(), covariance.clone(), kind, check_data=False)
            for mean, covariance in zip(means, covariances, strict=True)
        ]
        mixture = GeneralMixtureModel(
            normals, weights.clone(), max_iter=steps, tol=-np.inf, check_data=False
        )
        return np.stack([normal.means.numpy() for normal in mixture.fit(x).distributions])

    return _in_turn(fit_one, *map(torch.from_numpy, (weights, means, covariances)))


def armadillo(covariance, x, weights, means, covariances):
    real, source = "float" if x.dtype == np.float32 else "double", Path(__file__).parent
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "armadillo.so")
        flags = f"-O3 -march=native -fopenmp -shared -fPIC -DARMA_NO_DEBUG -DREAL={real}".split()
        subprocess.run(
            ["g++", *flags, source / "armadillo.cpp", "-larmadillo", "-o", path], check=True
        )
        fit = ctypes.CDLL(path).fit
    fit.restype = ctypes.c_bool

    def fit_one(steps, weights, means, covariances):
        means = means.copy()
        pointers = (ctypes.c_void_p(a.ctypes.data) for a in (x, weights, means, covariances))
        if not fit(covariance == "full", *x.shape, len(means), steps, *pointers):
            raise RuntimeError("An EM step of Armadillo failed.")
        return means

    return _in_turn(fit_one, weights, means, covariances)


def _in_turn(fit_one, *starts):
    return lambda steps: np.stack([fit_one(steps, *start) for start in zip(*starts, strict=True)])


LIBRARIES = {
    "jaxem": jaxem,
    "scikit-learn": scikit_learn,
    "gmmx": gmmx,
    "Armadillo": armadillo,
    "torchgmm": torchgmm,
    "pomegranate": pomegranate,
}

# gmmx raises on any other dtype than float32.
UNSUPPORTED = {("gmmx", "float64")}
