"""Information criteria, model selection and the likelihood-ratio test."""
