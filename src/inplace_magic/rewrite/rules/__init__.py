"""One rule to a module. Each takes a `Case`, and yields candidates or raises `Declined`."""
