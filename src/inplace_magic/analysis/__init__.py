"""What the user's code does, worked out from its syntax, its objects and the trace."""
