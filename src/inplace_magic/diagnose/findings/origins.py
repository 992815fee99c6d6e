"""This is another path to a name of `diagnose.targets`."""

from inplace_magic.diagnose.targets import expansion

__all__ = ["expansion"]
