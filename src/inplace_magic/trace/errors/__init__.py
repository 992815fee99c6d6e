"""Each module here reads one way in which PyTorch raises, and turns the error into events."""
