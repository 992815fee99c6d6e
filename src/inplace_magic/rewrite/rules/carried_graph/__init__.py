"""These rules mend a loop that uses the graph of an earlier iteration, or one made before it."""
