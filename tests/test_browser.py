"""The report in real JupyterLab. `SCREENSHOTS=folder` keeps a picture of each view."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import sync_playwright

from tests.support import ROOT

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
DEMO = os.environ.get("BROWSER_DEMO", "1_basics.ipynb")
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


@pytest.fixture
def lab(tmp_path):
    notebook = nbformat.read(ROOT / "demo" / DEMO, as_version=4)
    nbformat.write(notebook, tmp_path / DEMO)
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
        checks = sum(cell.source.startswith("%%autograd_check") for cell in notebook.cells)
        yield f"http://127.0.0.1:{port}/lab/tree/{DEMO}?token={token}", len(notebook.cells), checks
    finally:
        server.terminate()
        server.wait(30)


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_the_report_fits_and_is_readable_in_both_themes(lab):
    address, cells, checks = lab
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page()
        page.set_default_timeout(60_000)
        page.goto(address)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )

        def command(name, **arguments):
            page.evaluate(
                "([n, a]) => jupyterapp.commands.execute(n, a).then(() => 0)", [name, arguments]
            )

        command("application:toggle-left-area")
        for index in range(cells):  # one by one, since some fail on purpose
            page.evaluate(
                "i => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index
            )
            command("notebook:run-cell")
        reports = page.locator(".inplace-magic")
        reports.nth(checks - 1).wait_for()
        assert reports.first.inner_text().startswith("error[")

        for theme in ("Light", "Dark"):
            command("apputils:change-theme", theme=f"JupyterLab {theme}")
            page.wait_for_selector(
                f"body[data-jp-theme-name='JupyterLab {theme}']", state="attached"
            )
            page.wait_for_selector("#jupyterlab-splash", state="detached")
            for width in (1300, 700):
                page.set_viewport_size({"width": width, "height": 1500})
                page.wait_for_timeout(700)
                if folder := os.environ.get("SCREENSHOTS"):
                    page.locator(".jp-CodeCell:has(.inplace-magic)").first.evaluate(
                        "e => e.scrollIntoView()"
                    )
                    page.screenshot(path=Path(folder) / f"{theme}-{width}.png")
                assert page.evaluate(OVERFLOW) <= 1
                assert page.evaluate(LOWEST_CONTRAST) >= 4.5
