"""These rules change the order of forward passes, writes, backward passes and steps."""
