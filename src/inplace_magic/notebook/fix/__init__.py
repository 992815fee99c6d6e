"""`%autograd_fix` turns a report's rewrite into one cell that leads back to training."""
