"""Array algorithms that models share."""
