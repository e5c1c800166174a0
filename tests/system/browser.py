"""The dashboard in Chromium. With SCREENSHOTS set to a folder, `look` saves each page in both widths and themes."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1280, "height": 900}
# Finds the texts that are cut off or that stick out of the window, and the labels of a chart that overlap.
FAULTS = """() => {
  const root = document.querySelector("dialog[open]") ?? document.body;
  const shown = [...root.querySelectorAll("*")].filter((it) => it.checkVisibility() && !it.closest("svg svg"));
  const isCut = (it) => it instanceof HTMLElement && it.clientWidth && it.scrollWidth > it.clientWidth + 1;
  const isOutside = (box) => box.left < 0 || box.right > innerWidth;
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const labels = shown.filter((it) => it.matches("text"));
  const boxes = labels.map((it) => it.getBoundingClientRect());
  return [
    ...shown.filter((it) => isCut(it) || isOutside(it.getBoundingClientRect())),
    ...labels.filter((_, one) => boxes.some((box, other) => one !== other && meet(box, boxes[one]))),
  ].map((it) => it.outerHTML.slice(0, 200));
}"""

expect.set_options(timeout=30_000)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@contextlib.contextmanager
def dashboard(url):
    """Yields the page. It must raise no error, and load nothing from elsewhere."""
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, mishaps = browser.new_page(viewport=DESKTOP, has_touch=True), []
        page.on("pageerror", lambda error: mishaps.append(error))
        page.on("console", lambda message: "net::ERR" in message.text or mishaps.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or mishaps.append(request.url))
        page.goto(url)
        yield page
        assert not mishaps


def look(page, name):
    """Checks that everything on the page can be read, on a phone and on a desktop."""
    for size in (PHONE, DESKTOP):
        page.set_viewport_size(size)
        assert page.evaluate(FAULTS) == []
        for theme in ("dark", "light") if (folder := os.environ.get("SCREENSHOTS")) else ():
            page.emulate_media(color_scheme=theme)
            path = Path(folder, f"{name}-{size['width']}-{theme}.png")
            page.screenshot(path=path, full_page=not page.locator("dialog[open]").count())
