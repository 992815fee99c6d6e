"""For each rule of `rules/views`, code that it fixes and code that it must leave."""

from tests.rewrite.examples.programs import BACK

# Each cell stands with a piece of the rewritten text.
FIXES = {
    "copy_parts": [
        ("p, q = (w * 1).chunk(2)\ny = p * q\np /= 2" + BACK, "y = p.clone() * q"),
        ("y, z = w.exp().chunk(2)\ny += 1" + BACK, "[part.clone() for part in w.exp"),
    ],
    "index_parts": [
        ("y = w.exp()\np, q = th.chunk(y, 2)\np += 1" + BACK, "th.tensor_split(y, 2)"),
        ("y = w * 1\nfor p in y.chunk(4):\n    p += 1" + BACK, "size = y.chunk(4)[0].size(0)"),
    ],
    "view_with_grad": [
        ("y = w * 1\nwith torch.no_grad():\n    p = y[:2]\np += 1" + BACK, "1\np = y[:2]\np += 1")
    ],
    "leave_inference_mode": [
        ("with th.inference_mode():\n    y = [w * 2]\ny[0] += 1", "with torch.no_grad():")
    ],
}

# Each cell stands with a piece of the reason, and the code of the line that the reason names.
LEAVES = {
    "copy_parts": [
        ("y = w * 1\np, q = y.chunk(2)\np += 1" + BACK, "`y` was not meant to change", None),
    ],
    "index_parts": [
        (
            "y = w * 1\nfor p in y.view(-1).chunk(4):\n    p += 1" + BACK,
            "`y.view(-1)` would be computed again",
            "for p in y.view(-1).chunk(4):",
        ),
    ],
    "view_with_grad": [
        (
            "with torch.no_grad():\n    y = (w * 2)[:2]\ny += w[:2]" + BACK,
            "may do more than give a view a name",
            "y = (w * 2)[:2]",
        ),
    ],
    "leave_inference_mode": [
        (
            "with torch.inference_mode(mode=True):\n    y = [w * 2]\ny[0] += 1",
            "is given an argument",
            "with torch.inference_mode(mode=True):",
        ),
    ],
}
