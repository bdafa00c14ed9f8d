"""Linear algebra, special functions, solvers and quadrature rules."""
