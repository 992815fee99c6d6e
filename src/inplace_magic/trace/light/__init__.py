"""The light check: no dispatch mode, only a log of writes that is read when PyTorch raises."""
