"""Running code to plain events. PyTorch's private API is used in this package alone."""
