"""The manual's site builds without a warning, and works in a real browser."""

import functools
import http.server
import subprocess
import sys
import threading

import pytest

from scripts.manual import public_api
from tests.support import browser
from tests.support.runs import REPOSITORY

pytestmark = pytest.mark.slow

# A term of the field, and a page that must be among the first three results of a search for it.
TERMS = {
    "gradient accumulation": "how-to/supervised.html",
    "prioritized": "how-to/replay.html",
    "replay buffer": "how-to/replay.html",
    "fine-tune": "how-to/resuming.html",
    "Polyak": "explanations/sac.html",
    "target_noise_clip": "reference/rl.html",
}


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", f"--site-dir={folder}"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder


def test_the_reference_has_every_public_name_and_the_flat_keywords(site):
    html = "".join(path.read_text() for path in site.glob("reference/*.html"))
    paths = [*public_api.paths().values()]
    paths += [f"{path}.{name}" for kind, path in public_api.paths().items() for name in public_api.members_of(kind)]
    assert [path for path in paths if f'id="{path}"' not in html] == []
    assert "<code>n_passes</code>" in html
    assert "PPOSettings" not in (site / "reference/rl.html").read_text()


@pytest.mark.skipif(not browser.CHROMIUM, reason="needs chromium on the path")
def test_pictures_and_search_work_and_nothing_comes_from_elsewhere(site):
    from playwright.sync_api import sync_playwright

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address, problems, widths = f"http://127.0.0.1:{server.server_port}", [], []
    with server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser.CHROMIUM, args=browser.FLAGS).new_page()
        page.on("request", lambda request: request.url.startswith(address) or problems.append(request.url))
        page.on("response", lambda response: response.status < 400 or problems.append(response.url))
        page.on("pageerror", lambda error: problems.append(error))
        for path in (path for path in site.rglob("*.html") if "<img" in path.read_text()):
            page.goto(f"{address}/{path.relative_to(site)}")
            widths += page.evaluate("[...document.images].map(image => image.naturalWidth)")
        for term, found in TERMS.items():
            page.goto(f"{address}/index.html?q={term}")
            results = page.locator(".md-search-result__item > .md-search-result__link:first-child")
            results.first.wait_for()
            if not any(found in result.get_attribute("href") for result in results.all()[:3]):
                problems.append(f"A search for {term} misses {found}.")
        server.shutdown()
    assert problems == []
    assert len(widths) > 15
    assert min(widths) > 400
