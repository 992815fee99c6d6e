"""These rules send a write to a new tensor, and leave the old one as it was."""
