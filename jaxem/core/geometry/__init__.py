"""Parameter spaces: coordinates, bounds, symmetries and singularities."""
