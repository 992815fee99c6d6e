"""Detectors gather evidence of what PyTorch does not check, such as a silently wrong gradient."""
