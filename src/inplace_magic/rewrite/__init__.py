"""Findings and source to edits, one module for each family of fix. Pure."""
