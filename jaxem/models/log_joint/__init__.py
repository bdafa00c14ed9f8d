"""Models that are defined by their joint log-density."""
