"""An explorer on a page, worked as a reader works it."""

import re

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="needs the dev extra").expect

# Playwright's own wait looks less and less often, and so adds up to a second to each compilation.
_SETTLED = """async (root) => {
    for (const start = Date.now(); root.ariaBusy !== "false"; await new Promise((go) => setTimeout(go, 20)))
        if (Date.now() - start > 120_000) throw new Error("The explorer is still busy.");
}"""
_CUT_OFF = """(root) => {
    const clips = (e) => e === root || ["hidden", "clip"].includes(getComputedStyle(e).overflowX);
    const boxes = [root, ...root.querySelectorAll(":not(svg, svg *, input, select)")];
    const cut = boxes.filter((e) => clips(e) && e.scrollWidth > e.clientWidth + 1);
    const labels = [...root.querySelectorAll(".tkx-chart svg > text")];
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom - 1 && b.top < a.bottom - 1;
    for (const label of labels) {
        const [own, chart] = [label, label.parentNode].map((e) => e.getBoundingClientRect());
        const leaves = own.left < chart.left || own.right > chart.right || own.bottom > chart.bottom;
        const touches = labels.some((other) => other !== label && meet(own, other.getBoundingClientRect()));
        if (leaves || touches) cut.push(label);
    }
    return cut.map((e) => e.textContent.slice(0, 80));
}"""


class Reader:
    def __init__(self, root):
        self.root = root
        self.settled()

    def __call__(self, selector, text=None):
        return self.root.locator(selector, has_text=text)

    def settled(self):
        self.root.evaluate(_SETTLED)
        return self

    def click(self, selector, text=None):
        self(selector, text).first.click()
        return self.settled()

    def choose(self, menu, text):
        control = self(f'select[aria-label="{menu}"]')
        labels = control.locator("option").all_text_contents()
        control.select_option(label=next(label for label in labels if text in label))
        return self.settled()

    def chosen(self, menu):
        return self(f'select[aria-label="{menu}"] option:checked').text_content()

    def fill(self, selector, text):
        self(selector).fill(text)
        if "[name=" in selector:  # a config's field acts when it is left, and the others as they are typed in
            self.root.page.keyboard.press("Tab")
        return self.settled()

    def stage(self, side, name):
        return self.click(f".tkx-{side} [role=tab]", re.compile(f"^{name}$"))

    def lines(self, side):
        return "\n".join(self(f".tkx-{side} .tkx-line").all_text_contents())

    def lit(self, side):
        return "\n".join(self(f".tkx-{side} .tkx-lit").all_text_contents())

    def fact(self, name):
        return self(f'[data-fact="{name}"] :is(b, td)').all_text_contents()

    def brightness(self):
        """Of the background and of the text, from 0 to 255."""
        colours = self.root.evaluate("e => [getComputedStyle(e).backgroundColor, getComputedStyle(e).color]")
        return [sum(map(int, re.findall(r"\d+", colour)[:3])) / 3 for colour in colours]

    def copy(self, button):
        expect(self.click("button", button)("button", "Copied")).to_be_visible()
        return self.root.evaluate("() => navigator.clipboard.readText()")

    def text(self, selector):
        return " ".join(self(selector).all_text_contents())

    def focus(self):
        return self.root.evaluate("() => document.activeElement.name || document.activeElement.ariaLabel")

    def cut_off(self):
        """What overflows a box that cannot scroll, and the labels that leave their chart or touch one another."""
        return self.root.evaluate(_CUT_OFF)


def open_file(page, path):
    page.goto(path.as_uri())
    return Reader(page.locator(".tkx"))
