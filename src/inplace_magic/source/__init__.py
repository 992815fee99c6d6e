"""The user's source: its text, its syntax, its names and the objects behind them."""
