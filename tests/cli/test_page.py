"""The page at /, in headless Chromium."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys

from tests.server import ENDLESS, wait_for

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b> &amp;"
LETTER_AND_SPACE = (66, 222)  # token ids; a stream of random glyphs takes long to lay out
FLAGS = """
    --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-dev-shm-usage
"""


@pytest.fixture
def browser(tmp_path, monkeypatch):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (chromium and driver):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("needs chromium and chromedriver on PATH")
    monkeypatch.setenv("SE_AVOID_STATS", "true")
    monkeypatch.setenv("SE_OFFLINE", "true")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in [*FLAGS.split(), f"--user-data-dir={tmp_path}"]:
        options.add_argument(flag)
    if os.geteuid() == 0:  # it will not start as root otherwise
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def steer(browser, **fields):
    """Adds fields to the page's requests, since the tiny model says nothing useful by itself."""
    browser.execute_script(
        f"""
        window.realFetch ??= window.fetch;
        window.fetch = (path, options) => {{
          if (!options?.body) return realFetch(path, options);
          window.lastRequest = {{...JSON.parse(options.body), ...{json.dumps(fields)}}};
          return realFetch(path, {{...options, body: JSON.stringify(lastRequest)}});
        }};
        """
    )


def test_a_visit_with_a_key_markup_a_refusal_and_a_stop(server, browser):
    def find(selector):
        return browser.find_element("css selector", selector)

    browser.get(server.url)
    wait_for(find("#key").is_displayed)
    find("#key").send_keys(server.key, Keys.ENTER)
    wait_for(lambda: find("#model").text == "tiny")

    steer(browser, structured_outputs={"choice": [MARKUP]})
    find("#message").send_keys(MARKUP, Keys.ENTER)
    wait_for(lambda: find(".content").text == MARKUP and find("#send").is_displayed())
    assert find(".user").text == MARKUP
    assert not browser.find_elements("css selector", "main img, main b")
    assert browser.title == "Lockstep"

    steer(browser, temperature=-1)
    find("#message").send_keys("More", Keys.ENTER)
    wait_for(lambda: "temperature" in find("#notice").text)
    assert find("#message").get_property("value") == "More"

    with server.stream(ENDLESS):
        steer(browser, ignore_eos=True, logit_bias=dict.fromkeys(LETTER_AND_SPACE, 100))
        find("#send").click()
        server.wait_for_load(running=2, waiting=0)
        with server.stream(ENDLESS):
            wait_for(lambda: (find("#running").text, find("#waiting").text) == ("2", "1"))
        assert find("#kv").text.endswith("%")
        wait_for(lambda: "tokens/s" in find("article:last-child small").text)
        assert float(find("#rate").text) > 0
        find("#stop").click()
        server.wait_for_load(running=1, waiting=0)
    sent = browser.execute_script("return lastRequest.messages")
    assert [message["content"] for message in sent] == [MARKUP, MARKUP, "More"]
    logged = [entry for entry in browser.get_log("browser") if entry["source"] != "network"]
    assert not logged
