import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

SECONDS = 200


def hear_signals():
    """A child inherits that `nohup`, or a shell's `&`, has its parent ignore these."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


class Project:
    """A folder of scripts, and Python started in it."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def write(self, **modules):
        for name, text in modules.items():
            (self.folder / f"{name}.py").write_text(textwrap.dedent(text), encoding="utf-8")

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def report(self):
        return json.loads(self.read("report.json"))

    def files(self):
        paths = (path for path in self.folder.rglob("*") if "__pycache__" not in path.parts)
        return {path: path.read_bytes() for path in paths if path.is_file()}

    def start(self, *arguments, within="."):
        environment = {**os.environ, "PYTHONUTF8": "1", "GLOO_SOCKET_IFNAME": "lo"}
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.folder / within,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,  # away from the terminal, if the tests have one
            preexec_fn=hear_signals,
        )
        self.started.append(process)
        return process

    def finish(self, process):
        printed = process.communicate(timeout=SECONDS)
        return subprocess.CompletedProcess(process.args, process.returncode, *printed)

    def python(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def check(self, *arguments, **options):
        return self.python("-m", "inplace_magic", *arguments, **options)


@pytest.fixture
def project(tmp_path):
    opened = Project(tmp_path)
    yield opened
    for process in opened.started:
        if process.poll() is None:
            os.killpg(process.pid, 9)
