"""`python -m inplace_magic`: runs a script under a check, and tries or applies the fix."""
