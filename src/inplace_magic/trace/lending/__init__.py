"""Lets a run go on past its faults, with the gradient of the code as written."""
