"""Single and multiple imputation, and the pooling of analyses."""
