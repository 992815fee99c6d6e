"""This package draws a report as text or HTML. No other package imports rich."""
