"""This package turns a trace into findings and table rows. It never touches the running program."""
