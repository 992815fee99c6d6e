"""Events to findings and per-line rows. Pure: nothing here touches the running program."""
