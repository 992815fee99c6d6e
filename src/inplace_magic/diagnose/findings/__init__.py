"""Each module here puts one sort of fault into words, as a `Finding`."""
