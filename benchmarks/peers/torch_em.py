"""A plain PyTorch EM for Gaussian mixtures, by matrix products over a gigabyte of rows at once."""

import math

import torch


class TorchEM:
    """EM on `x` from one start, on a GPU if there is one."""

    def __init__(self, covariance, x, weights, means, covariances):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        arrays = x, weights, means, covariances
        self.covariance = covariance
        self.x, *self.start = (torch.tensor(array, device=device) for array in arrays)

    def compute_sums(self, weights, means, covariances):
        """Return the counts, the first and second moments, and the log-likelihood."""
        (k, d), is_full = means.shape, self.covariance == "full"
        if is_full:
            roots = torch.linalg.cholesky(covariances)
            inverses = torch.linalg.inv(roots).mT
            log_determinants = 2 * roots.diagonal(dim1=1, dim2=2).log().sum(1)
        else:
            precisions = 1 / covariances.reshape(k, -1)
            log_determinants = -precisions.log().expand(k, d).sum(1)
        offsets = weights.log() - (log_determinants + d * math.log(2 * math.pi)) / 2
        counts = first = second = total = 0
        for rows in self.x.split(2**28 // (k * d if is_full else k)):
            if is_full:
                centred = rows - means[:, None]
                distances = (centred @ inverses).square().sum(2)
            else:
                squares = rows.square()
                squares = squares if self.covariance == "diagonal" else squares.sum(1, keepdim=True)
                distances = precisions @ squares.T - 2 * (precisions * means) @ rows.T
                distances += (precisions * means.square()).sum(1, keepdim=True)
            joint = offsets[:, None] - distances / 2
            q = (joint - (density := joint.logsumexp(0))).exp()
            counts, first, total = counts + q.sum(1), first + q @ rows, total + density.sum()
            second += (q[:, :, None] * centred).mT @ centred if is_full else q @ squares
        return counts, first, second, total

    def run_e_step(self):
        """Return the log-likelihood at the start, after a whole E-step."""
        return self.compute_sums(*self.start)[3].item()

    def run_steps(self, step_count):
        """Return the means after `step_count` iterations with diagonal covariances."""
        params = self.start
        for _ in range(step_count):
            counts, first, second, _ = self.compute_sums(*params)
            means = first / counts[:, None]
            params = counts / len(self.x), means, second / counts[:, None] - means.square()
        return params[1].cpu().numpy()
