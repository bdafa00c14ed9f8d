"""Linear regressions and vector autoregressions."""
