"""A first fit, for a terminal: it prints the result and its checks, and saves a picture."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxem
from jaxem import families, plot

x = np.loadtxt(Path(__file__).parents[1] / "data/faithful.csv", delimiter=",", skiprows=1)
model = jaxem.Mixture(families.Gaussian(covariance="full"), n_components=2)
result = jaxem.fit(model, x, key=jax.random.key(0), n_restarts=32)
print(result)
print(jaxem.verify(model, result.params, x))

# From a poor start, each E-step closes the gap KL, and each M-step raises L and ln p together.
poor = jaxem.init(model.replace(seeding="random"), x, jax.random.key(3))
path = jaxem.half_steps(model, poor, x, n_steps=8)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
plot.ellipses(model, result.params, x, ax=left).set(xlabel="eruption (min)", ylabel="wait (min)")
plot.decomposition(path, ax=right)
figure.savefig("quickstart.png", dpi=120)
print("Saved quickstart.png")
