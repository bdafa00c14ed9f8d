"""Information matrices, standard errors and the bootstrap."""
