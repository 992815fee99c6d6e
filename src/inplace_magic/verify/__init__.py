"""This package tries rewrites in hidden runs, and compares their numbers with a reference."""
