"""These rules add `inputs=` or `retain_graph=True` to a backward call."""
