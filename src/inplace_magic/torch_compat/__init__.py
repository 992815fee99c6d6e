"""This package wraps PyTorch's private API, and stands in for what older versions lack."""
