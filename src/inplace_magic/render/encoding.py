"""Fits a report to an output that lacks its signs, as a pipe on Windows does."""

from __future__ import annotations

# Each stand-in is as wide as its sign, so that marks stay under their code.
_STAND_INS = dict(zip("│─┌↳→×…·✓✗", "|-+>>x~.vx", strict=True))


def encodable(text: str, encoding: str | None) -> str:
    """Return the text with only what `encoding` can write. Letters that it lacks are escaped."""
    if encoding is None:
        return text
    for sign, stand_in in _STAND_INS.items():
        if not sign.encode(encoding, "ignore"):
            text = text.replace(sign, stand_in)
    return text.encode(encoding, "backslashreplace").decode(encoding)
