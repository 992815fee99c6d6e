"""This package turns findings into edits of the user's source. It runs none of that source."""
