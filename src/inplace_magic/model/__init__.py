"""The stages hand each other this plain data. Nothing here holds a tensor, a node or a frame.

`timeline` says what ran. `objects` copies what the user's names led to, and refers to the timeline.
`events` describes faults with the help of both.
"""
