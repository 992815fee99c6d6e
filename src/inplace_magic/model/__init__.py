"""Plain data that the stages hand to each other. Nothing here holds a tensor, a node or a frame."""
