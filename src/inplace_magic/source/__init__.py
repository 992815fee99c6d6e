"""Frames to statements, column spans and the user's own names."""
