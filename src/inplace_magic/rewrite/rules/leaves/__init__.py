"""These rules mend a write to a leaf that requires grad."""
