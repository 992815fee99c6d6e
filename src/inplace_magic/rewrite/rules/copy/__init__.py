"""These rules give a saved tensor, or the source of a write, storage of its own."""
