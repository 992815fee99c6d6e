"""This package checks cells and shows their reports. No other package imports IPython."""
