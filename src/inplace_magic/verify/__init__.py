"""Snapshot, trial runs and comparison. The caller supplies the sources and a way to run them."""
