"""Numerical M-steps: damped Newton steps on the parts of Q that have no closed-form maximum."""
