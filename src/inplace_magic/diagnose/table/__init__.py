"""This package makes the report's table, with one row for each of the user's lines."""
