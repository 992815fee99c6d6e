"""This package keeps a run that only we asked for away from the user's files."""
