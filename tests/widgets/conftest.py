"""Headless Chromium, with pages on which any console error fails the test."""

import shutil

import pytest

QUIET = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if found is None:
        pytest.skip("needs Chromium on PATH (apt install chromium)")
    api.expect.set_options(timeout=120_000)
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=found, args=QUIET)
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def windows(browser):
    """Pages by their options. A new window costs Chromium more than most tests do, so tests share them."""
    errors, pages = [], {}

    def note_request(request):
        if not request.url.startswith(("file:", "data:", "blob:", "http://127.0.0.1:")):
            errors.append(f"a request left the machine: {request.url}")

    def page_for(name="first", **options):
        if (key := (name, *options.items())) not in pages:
            clipboard = ["clipboard-read", "clipboard-write"]
            context = browser.new_context(viewport={"width": 1280, "height": 1000}, permissions=clipboard, **options)
            page = pages[key] = context.new_page()
            page.set_default_timeout(120_000)
            page.on("console", lambda said: said.type == "error" and errors.append(f"{said.text} at {said.location}"))
            page.on("pageerror", lambda error: errors.append(error.stack))
            page.on("request", note_request)
        return pages[key]

    return page_for, errors


@pytest.fixture
def window(windows):
    page_for, errors = windows
    errors.clear()
    yield page_for
    assert errors == []
