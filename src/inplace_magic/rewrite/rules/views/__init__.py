"""These rules make a view, or an inference tensor, in a way that allows writes to it."""
