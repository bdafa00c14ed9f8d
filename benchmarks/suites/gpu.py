"""jaxem beside plain PyTorch, gmmx and dynamax's parallel scans, in float32 on one GPU.

Each answer is compared with jaxem's in float64. Without a GPU, the suite runs on the CPU at a
fiftieth of the size.
"""

import os
from typing import NamedTuple

import numpy as np
from peers import mixtures
from peers.sequences import our_hmm, our_ssm
from problems import Problem
from timing import best_time, in_fresh_process, table

from suites.iteration import PEER_PYTHON
from suites.sequences import chains, systems

STEP_COUNT = 6


def time_iteration(run):
    """Return the seconds of one step of `run(step_count)`, and its result after `STEP_COUNT`."""
    seconds, result = best_time(run, STEP_COUNT, min_seconds=0.3)
    return (seconds - best_time(run, 1, min_seconds=0.3)[0]) / (STEP_COUNT - 1), result


class MixtureJob(NamedTuple):
    """An E-step, whose answer is the log-likelihood, or else an iteration and its means."""

    problem: Problem
    covariance: str
    is_e_step: bool
    peer: str = "PyTorch"

    def __str__(self):
        description = str(self.problem).replace(self.problem.covariance, self.covariance)
        return f"{'E-step' if self.is_e_step else 'iteration'}, {description}"

    def draw(self, dtype):
        x, weights, means, covariances = self.problem.draw("float32")
        covariances = covariances[..., 0] if self.covariance == "spherical" else covariances
        return [array.astype(dtype) for array in (x, weights, means, covariances)]

    def time_jaxem(self, dtype):
        import jax

        import jaxem

        x, weights, *moments = self.draw(dtype)
        data = jaxem.Data(x)
        if not self.is_e_step:
            return time_iteration(mixtures.jaxem(self.covariance, data, weights, *moments))
        model = jaxem.Mixture(jaxem.families.Gaussian(self.covariance), self.problem.k)
        components = jaxem.families.GaussianParams(*(leaf[0] for leaf in moments))
        start = jax.device_put(jaxem.MixtureParams(weights[0], components))
        e_step = jax.jit(jaxem.e_step)
        return best_time(lambda: float(jax.block_until_ready(e_step(model, start, data))[1]))

    def time_peer(self):
        x, *starts = self.draw("float32")
        if self.peer == "gmmx":
            return time_iteration(mixtures.gmmx(self.covariance, x, *starts))
        from peers.torch_em import TorchEM

        peer = TorchEM(self.covariance, x, *(leaf[0] for leaf in starts))
        return best_time(peer.run_e_step) if self.is_e_step else time_iteration(peer.run_steps)


class SequenceJob(NamedTuple):
    """A whole iteration against dynamax's E-step. The answer is the start's log-likelihood."""

    length: int
    is_hmm: bool
    peer: str = "dynamax"

    def __str__(self):
        name = "Baum-Welch, {} × 2" if self.is_hmm else "Kalman EM, {} × 8"
        return name.format(self.length) + ", 4 states"

    def draw(self):
        if self.is_hmm:
            x, starts = chains(1, self.length, 2, 4, 1)
            return x[0], [leaf[0] for leaf in starts]
        x, start = systems(1, self.length, 8, 4, 1)
        return x[0], start

    def time_jaxem(self, dtype):
        import jaxem

        x, start = self.draw()
        (model, init), data = (
            (our_hmm if self.is_hmm else our_ssm)(start),
            jaxem.Data(x.astype(dtype)),
        )

        def run(step_count):
            options = {"method": jaxem.EM(), "tol": 0, "max_iter": step_count}
            return np.asarray(jaxem.fit(model, data, init=init, **options).history)[0]

        return time_iteration(run)

    def time_peer(self):
        import jax
        from dynamax import hidden_markov_model, linear_gaussian_ssm

        x, start = jax.device_put(self.draw())

        def smooth_chain(x, initial, transitions, means, variances):
            log_densities = jax.scipy.stats.norm.logpdf(x[:, None], means, variances**0.5).sum(2)
            return hidden_markov_model.parallel_hmm_smoother(initial, transitions, log_densities)

        def smooth_system(x, dynamics, emissions):
            params, _ = linear_gaussian_ssm.LinearGaussianSSM(4, 8).initialize(
                jax.random.key(0),
                dynamics_weights=dynamics,
                dynamics_covariance=jax.numpy.eye(4),
                emission_weights=emissions,
                emission_covariance=jax.numpy.eye(8),
            )
            return linear_gaussian_ssm.parallel_lgssm_smoother(params, x)

        smooth = jax.jit(smooth_chain if self.is_hmm else smooth_system)
        with jax.default_matmul_precision("highest"):
            return best_time(
                lambda: float(jax.block_until_ready(smooth(x, *start)).marginal_loglik)
            )


def list_jobs(divisor):
    """Return the jobs, with their rows, restarts or steps divided by `divisor`."""
    row_count = 10**6 // divisor
    return [
        MixtureJob(Problem(row_count, 128, 1024, "diagonal", "touching"), "spherical", True),
        MixtureJob(Problem(row_count, 32, 64, "full", "touching"), "full", True),
        MixtureJob(Problem(row_count, 32, 32, "diagonal", "touching"), "diagonal", False),
        MixtureJob(Problem(2000, 4, 5, restarts=1024 // divisor), "full", False, "gmmx"),
        SequenceJob(100_000 // divisor, is_hmm=True),
        SequenceJob(10_000 // divisor, is_hmm=False),
    ]


def get_device_kind():
    import jax

    return jax.devices()[0].device_kind


def report(rows=None):
    """Print milliseconds at full precision, with the data already on the device."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    kind = in_fresh_process(get_device_kind, dtype="float32")

    def measure_row(job):
        seconds, answer = in_fresh_process(job.time_jaxem, "float32", dtype="float32")
        expected = in_fresh_process(job.time_jaxem, "float64", dtype="float64")[1]
        peer_seconds, peer_answer = in_fresh_process(
            job.time_peer, dtype="float32", python=PEER_PYTHON
        )
        errors = (
            np.abs(a - expected).max() / np.abs(expected).max() for a in (answer, peer_answer)
        )
        times = f"{1e3 * seconds:.2f}", job.peer, f"{1e3 * peer_seconds:.2f}"
        return (
            job,
            *times,
            f"{peer_seconds / seconds:.1f}",
            " and ".join(f"{e:.0e}" for e in errors),
        )

    jobs = list_jobs(50 if kind == "cpu" else 1)
    header = [kind, "jaxem", "peer", "its time", "× peer", "relative errors"]
    table(header, (measure_row(jobs[index]) for index in rows or range(len(jobs))))
