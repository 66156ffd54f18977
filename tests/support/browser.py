"""Opens a real TensorBoard in headless Chromium."""

import contextlib
import shutil

from tests.support import events

CHROMIUM = shutil.which("chromium")
# Chromium would otherwise look for updates and the like.
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
SCREEN = {"width": 1440, "height": 900}


@contextlib.contextmanager
def tabs_of(logdir):
    """Yields a function that opens a tab by its name in the URL, and returns the page."""
    from playwright.sync_api import sync_playwright

    with events.tensorboard(logdir, True) as ask, sync_playwright() as playwright:
        events.wait_for(lambda: ask("plugin/scalars/tags"))
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)

        def open_tab(name="", width=SCREEN["width"]):
            page = browser.new_page(viewport=SCREEN | {"width": width})
            page.goto(f"{ask.address}/#{name}")
            return page

        yield open_tab
        browser.close()
