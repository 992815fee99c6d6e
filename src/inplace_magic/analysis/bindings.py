"""These functions live in `source.names`, from where new code imports them."""

from inplace_magic.source.names import bindings_of, is_local, own_nodes, parameters_of

__all__ = ["bindings_of", "is_local", "own_nodes", "parameters_of"]
