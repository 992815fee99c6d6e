"""Runs the README's example, and saves its report as the picture that the README shows."""

import re
import shutil
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from playwright.sync_api import sync_playwright

from inplace_magic import last_report

ROOT = Path(__file__).parent.parent
PAGE = '<body style="margin:0;padding:6px 16px;font-family:sans-serif">{}</body>'


def report_as_html() -> str:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    shell = InteractiveShell.instance()
    for cell in re.findall(r"(?ms)^```python\n(.*?)^```", readme):
        shell.run_cell(cell, store_history=True)
    return last_report()._repr_mimebundle_()["text/html"]


def main() -> None:
    html = report_as_html()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 860, "height": 100}, device_scale_factor=1.5)
        page.set_content(PAGE.format(html))
        page.screenshot(path=ROOT / "docs" / "report.png", full_page=True)


if __name__ == "__main__":
    main()
