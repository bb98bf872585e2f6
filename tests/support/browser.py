"""A real, headless Chromium."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver

from tests.support.waiting import wait_for


@contextlib.contextmanager
def chromium():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = [
        "headless",
        "disable-gpu",
        "no-first-run",
        "disable-background-networking",
        "window-size=1140,780",
    ]
    for flag in [*flags, *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


# Gives each visible text's contrast with what lies behind it, as WCAG 2 defines that.
_CONTRASTS = """
const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
const linear = (c) => (c / 255 <= 0.04045 ? c / 255 / 12.92 : ((c / 255 + 0.055) / 1.055) ** 2.4);
const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
const found = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
while (texts.nextNode()) {
  const parent = texts.currentNode.parentElement, text = texts.currentNode.data.trim();
  if (!text || !parent.checkVisibility() || parent.closest(":disabled")) continue;
  let opacity = 1, back;
  for (let each = parent; each; each = each.parentElement) {
    const style = getComputedStyle(each), colour = channels(style.backgroundColor);
    opacity *= style.opacity;
    if (colour[3] !== 0) back ??= colour;
  }
  const front = channels(getComputedStyle(parent)[parent instanceof SVGElement ? "fill" : "color"]);
  const seen = front.map((c, i) => c * opacity + back[i] * (1 - opacity));
  const [darker, lighter] = [luminance(seen), luminance(back)].sort((a, b) => a - b);
  found.push([text, (lighter + 0.05) / (darker + 0.05)]);
}
return found"""
_CUT_OFF = """
const [width] = arguments, cut = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
while (texts.nextNode()) {
  const range = new Range(), parent = texts.currentNode.parentElement;
  range.selectNode(texts.currentNode);
  const box = range.getBoundingClientRect();
  const frame = parent.closest("svg, .card, body").getBoundingClientRect();
  const outside = box.left < frame.left - 1 || box.right > Math.min(width, frame.right + 1);
  if (box.width && parent.checkVisibility() && outside) cut.push(texts.currentNode.data);
}
return document.documentElement.scrollWidth > width ? [...cut, "the page"] : cut"""


class Page:
    """The status page, as a person sees and uses it."""

    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        """Empty if it is hidden or absent."""
        script = (
            "const e = document.querySelector(arguments[0]); return e?.checkVisibility() ? e.innerText : ''"
        )
        return self.browser.execute_script(script, selector)

    def shows(self, selector, text, seconds=30):
        def what():
            return f"{text!r} in {selector}. The page says:\n{self.text('body')}"

        wait_for(lambda: text in self.text(selector), what, seconds, period=0.2)

    def click(self, selector):
        wait_for(lambda: self.is_idle() and self.find(selector).is_enabled(), selector)
        self.find(selector).click()

    def is_idle(self):
        return self.find("#decode").get_attribute("aria-busy") == "false"

    def give_key(self, key):
        self.shows("#login", "Admin key")
        self.find("#key").clear()
        self.find("#key").send_keys(f"{key}\n")

    def is_dimmed(self, selector):
        return float(self.find(selector).value_of_css_property("opacity")) < 0.7

    def enabled_buttons(self):
        return [
            each for each in self.browser.find_elements("css selector", ".pool button") if each.is_enabled()
        ]

    def emulate(self, width, scheme="light", height=800, scale=1):
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": width < 600}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def cut_off(self, width):
        """The texts that reach beyond their card or the screen."""
        return self.browser.execute_script(_CUT_OFF, width)

    def faint(self):
        """The texts below WCAG's level AA."""
        contrasts = self.browser.execute_script(_CONTRASTS)
        assert contrasts
        return [(text, ratio) for text, ratio in contrasts if not ratio >= 4.5]
