"""The report in real JupyterLab. `SCREENSHOTS=folder` keeps a picture of each view."""

import ast
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
SETUP = """%load_ext inplace_magic
import torch
import torch.nn.functional as F
from torch import nn
"""
MODULE = """%%autograd_check
class Recommender(nn.Module):
    def __init__(self, width=8, heads=2):
        super().__init__()
        self.heads = heads
        self.user_embeddings = nn.Embedding(10, width)
        self.attention_projection = nn.Linear(width, 3 * width)
        self.feed_forward = nn.Sequential(nn.Linear(width, width), nn.ReLU(inplace=True))
        self.output_projection = nn.Linear(width, 1)

    def forward(self, user_indices, padding_mask):
        user_embedding_input = self.user_embeddings(user_indices)
        batch, length, width = user_embedding_input.shape
        projected = self.attention_projection(user_embedding_input)
        queries, keys, values = projected.chunk(3, dim=-1)
        queries = queries.view(batch, length, self.heads, -1).transpose(1, 2)
        keys = keys.view(batch, length, self.heads, -1).transpose(1, 2)
        values = values.view(batch, length, self.heads, -1).transpose(1, 2)
        attention_scores = queries @ keys.transpose(-2, -1)
        attention_scores /= width**0.5
        attention_weights = attention_scores.softmax(dim=-1)
        context = (attention_weights @ values).transpose(1, 2).reshape(batch, length, width)
        hidden_state = user_embedding_input + context
        hidden_state = hidden_state + self.feed_forward(hidden_state)
        last_state = hidden_state[:, -1].clone()
        return self.output_projection(last_state)


model = Recommender()
targets = torch.rand(4, 1)
for step in range(3):
    user_indices = torch.randint(10, (4, 5))
    predictions = model(user_indices, None)
    loss = F.mse_loss(predictions, targets)
    model.zero_grad()
    loss.backward()
    print(step, loss.item())
    for parameter_of_the_model in model.parameters():
        parameter_of_the_model -= 0.1 * parameter_of_the_model.grad.clamp(min=-1.0, max=1.0)
"""
# The lowest WCAG contrast of any text in the reports, against the backgrounds beneath it.
LOWEST_CONTRAST = """() => {
  const pen = document.createElement('canvas').getContext('2d', {willReadFrequently: true});
  const paint = colour => {
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(v => v / 255)
      .map(v => v <= 0.03928 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  return Math.min(...[...document.querySelectorAll('.inplace-magic *')].map(element => {
    const layers = [];
    for (let e = element; e; e = e.parentElement)
      layers.unshift(getComputedStyle(e).backgroundColor);
    const back = ['white', ...layers].map(paint).pop();
    const front = paint(getComputedStyle(element).color);
    return Math.max(back, front) / Math.min(back, front);
  }));
}"""
OVERFLOW = """() => Math.max(...[...document.querySelectorAll('.inplace-magic')].map(
  report => report.parentElement.scrollWidth - report.parentElement.clientWidth))"""
SPLIT_NAMES = """() => {
  const texts = document.createTreeWalker(document.querySelector('.inplace-magic'), 4), split = [];
  for (let node; (node = texts.nextNode()); )
    for (const word of node.data.matchAll(/\\w+/g)) {
      const range = new Range();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) split.push(word[0]);
    }
  return split;
}"""
SELECTED_FIX = """() => {
  getSelection().selectAllChildren(document.querySelector('.inplace-magic-new'));
  const selected = getSelection().toString();
  getSelection().empty();
  return selected;
}"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


def new_notebook():
    cells = [nbformat.v4.new_code_cell(source) for source in (SETUP, MODULE)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


@pytest.fixture(scope="module")
def executed():
    return NotebookClient(new_notebook(), allow_errors=True).execute()


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page()
        page.set_default_timeout(60_000)
        page.route(re.compile(r"https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        yield page


@pytest.fixture(scope="module")
def lab(tmp_path_factory, executed):
    tmp_path = tmp_path_factory.mktemp("lab")
    nbformat.write(new_notebook(), tmp_path / "new.ipynb")
    nbformat.write(executed, tmp_path / "untrusted.ipynb")
    settings = tmp_path / "settings" / "@jupyterlab"
    for name, values in {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        path = settings / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    token = os.urandom(16).hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--port={port}", f"--IdentityProvider.token={token}", "--expose-app-in-browser"]
    command += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    folders = ("JUPYTERLAB_WORKSPACES_DIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR")
    environment = {name: str(tmp_path / f".{name}") for name in folders}
    environment["JUPYTERLAB_SETTINGS_DIR"] = str(settings.parent)
    server = subprocess.Popen(command, cwd=tmp_path, env={**os.environ, **environment})
    try:
        for _ in range(300):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/lab/workspaces/{{0}}/tree/{{0}}.ipynb?token={token}".format
    finally:
        server.terminate()
        server.wait(30)


def command(page, name, **arguments):
    page.evaluate("([n, a]) => jupyterapp.commands.execute(n, a).then(() => 0)", [name, arguments])


def wait_for_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
    )
    if not page.evaluate("jupyterapp.shell.leftCollapsed"):
        command(page, "application:toggle-left-area")


def assert_readable(page, view):
    report = page.locator(".inplace-magic")
    for width in (1300, 700):
        page.set_viewport_size({"width": width, "height": 4000})
        page.wait_for_timeout(700)
        if folder := os.environ.get("SCREENSHOTS"):
            report.screenshot(path=Path(folder) / f"{view}-{width}.png")
        assert report.inner_text().startswith("error[") and "<" not in report.inner_text()
        assert page.evaluate(OVERFLOW) <= 1 and page.evaluate(SPLIT_NAMES) == []
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    copied = page.evaluate(SELECTED_FIX)
    assert copied.startswith("    ") and len(copied.strip().splitlines()) > 1
    assert "torch.no_grad()" in ast.unparse(ast.parse("if True:\n" + copied))


def assert_readable_in_both_themes(page, view):
    for theme in ("Dark", "Light"):
        command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {theme}']", state="attached")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        assert_readable(page, f"{view}-{theme}")


def test_in_jupyterlab_and_after_a_reload(lab, page):
    page.goto(lab("new"))
    wait_for_kernel(page)
    command(page, "notebook:run-all-cells")
    assert_readable_in_both_themes(page, "run")
    command(page, "docmanager:save")
    page.reload()
    wait_for_kernel(page)
    assert_readable(page, "reloaded")


def test_in_an_untrusted_notebook(lab, page):
    page.goto(lab("untrusted"))
    wait_for_kernel(page)
    assert_readable_in_both_themes(page, "untrusted")


def test_exported_with_sanitising(executed, page):
    page.set_content(HTMLExporter(sanitize_html=True).from_notebook_node(executed)[0])
    assert_readable(page, "exported")
