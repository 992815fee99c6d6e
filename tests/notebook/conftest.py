import pytest


@pytest.fixture
def fix(notebook, capsys):
    """Runs `%autograd_fix`, and returns the inserted cell, if any, and what was printed."""

    def run(arguments=""):
        inserted = []
        notebook.shell.set_next_input = inserted.append
        capsys.readouterr()
        notebook.shell.run_line_magic("autograd_fix", arguments)
        assert len(inserted) <= 1
        return next(iter(inserted), None), capsys.readouterr().out

    return run
