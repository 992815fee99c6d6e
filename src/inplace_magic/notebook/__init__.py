"""Magics, cell execution and display. The only package that imports IPython."""
