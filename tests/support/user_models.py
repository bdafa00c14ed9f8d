"""Models written as a user would write them."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxem

# Rao's 197 animals (Dempster, Laird and Rubin 1977): each row is a class, weighted by its count.
ANIMALS = lambda: jaxem.Data(np.arange(4), weights=[125, 18, 20, 34])  # noqa: E731
THETA = (15 + np.sqrt(53809)) / 394


class MinimalLinkage(jaxem.Model):
    """Classes of probability ½ + θ/4, (1 − θ)/4, (1 − θ)/4 and θ/4, with only the two steps."""

    def e_step(self, theta, data):
        row, counts = data.x[:, 0].astype(int), data.row_weights
        p = jnp.array([2 + theta, 1 - theta, 1 - theta, theta])[row] / 4
        heads = jnp.array([theta / (2 + theta), 0, 0, 1])[row]
        tails = jnp.array([0.0, 1, 1, 0])[row]
        return (counts @ heads, counts @ tails), counts @ jnp.log(p)

    def m_step(self, theta, stats):
        return stats[0] / (stats[0] + stats[1])


class Linkage(MinimalLinkage):
    def q_function(self, theta, old_theta, data):
        heads, tails = self.e_step(old_theta, data)[0]
        return heads * jnp.log(theta) + tails * jnp.log1p(-theta)

    def unconstrain(self, theta):
        return jax.scipy.special.logit(theta)

    def constrain(self, logit):
        return jax.nn.sigmoid(logit)
