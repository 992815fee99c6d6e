"""Runs demo notebooks and prints what they show: `python demo/run.py [NOTEBOOK ...]`."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute(path):
    """Only cells tagged `raises-exception` may fail."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300).execute()
    return notebook


def shown(cell):
    texts = (out.get("text") or out.get("data", {}).get("text/plain", "") for out in cell.outputs)
    return "\n".join(filter(None, texts))


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        for cell in execute(path).cells:
            if cell.cell_type == "markdown":
                print(cell.source, end="\n\n")
            elif output := shown(cell):
                print(output, end="\n\n")
