"""End-to-end tests in Chromium, against the server and the sample data of `sendbook demo --serve`."""

import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.waiting import wait_until

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on PATH")
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)


@pytest.fixture(scope="module")
def sign_in_link(browser, tmp_path_factory):
    temp_directory, links = tmp_path_factory.mktemp("demo"), queue.Queue()
    command = [sys.executable, "-c", "from sendbook.cli import main; main()", "demo", "--serve", "--port", "0"]
    environment = {**os.environ, "TMPDIR": str(temp_directory)}
    with subprocess.Popen(command, cwd=temp_directory, env=environment, stdout=subprocess.PIPE, text=True) as demo:

        def read_sign_in_link():
            for line in demo.stdout:
                if match := re.search(r"http://127\.0\.0\.1:\S+token=\S+", line):
                    links.put(match[0])
            links.put(None)

        threading.Thread(target=read_sign_in_link, daemon=True).start()
        try:
            link = links.get(timeout=TIMEOUT_SECONDS)
            assert link, "the demo exited without printing a link"
            yield link
        finally:
            demo.send_signal(signal.SIGTERM)
    assert list(temp_directory.iterdir()) == [], "the demo did not delete its temporary files"


@pytest.fixture(scope="module")
def signed_in_page(browser, sign_in_link):
    page = browser.new_page()
    page.goto(sign_in_link)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
    return page


@pytest.fixture
def page(browser, signed_in_page):
    """The overview in a new browser context. A blocked or missing resource fails the test."""
    context, console_errors = browser.new_context(storage_state=signed_in_page.context.storage_state()), []
    page = context.new_page()
    page.set_default_timeout(TIMEOUT_SECONDS * 1000)
    page.on("console", lambda message: message.type == "error" and console_errors.append(message.text))
    page.goto(signed_in_page.url)
    yield page
    context.close()
    assert console_errors == []


def move_focus_to(page, target):
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"{target} was not focused after 40 Tab presses")


def test_keyboard_navigation_leads_from_address_search_to_failure_cause(page):
    move_focus_to(page, page.get_by_role("searchbox"))
    page.keyboard.type("Customer-1042@example.com\n")
    expect(page.get_by_text("This address is suppressed.")).to_be_visible()
    page.wait_for_load_state()
    move_focus_to(page, page.get_by_role("row").filter(has_text="Failed").get_by_role("link"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("The address is not valid")
    expect(page.locator(".timeline li").last).to_contain_text("550 <customer-1042@example.com>: no such user")


def test_dead_letter_group_is_previewed_retried_and_accepted(page):
    page.get_by_role("navigation", name="Sections").get_by_role("link", name="Dead letters").click()
    review_link = page.get_by_role("link", name="Review orders: Every allowed attempt failed")
    review_link.click()
    expect(page.get_by_text("http-503")).to_be_visible()
    count = page.get_by_role("heading", name="Preview").inner_text().removeprefix("Preview: ")
    delivery_url = page.locator("tbody a").first.evaluate("link => link.href")
    page.get_by_label("Reason").first.fill("The outage is over")
    page.get_by_role("button", name=f"Retry {count}").click()
    expect(page.get_by_role("status")).to_have_text(f"{count} queued again.")
    expect(review_link).to_have_count(0)
    heading = page.get_by_role("heading", level=1)
    wait_until(lambda: page.goto(delivery_url) and heading.inner_text() == "The provider accepted it")
    expect(page.locator(".timeline")).to_contain_text(['Reason: "The outage is over"'])


def test_no_page_overflows_360_px_viewport(page):
    page.set_viewport_size({"width": 360, "height": 740})
    home_url = page.url
    page.goto(home_url + "deliveries?status=failed&channel=email")
    delivery_url = page.locator("tbody a").first.get_attribute("href").removeprefix("/console/")
    paths = [
        "",
        "deliveries",
        "dead-letters",
        "channels",
        "suppressions",
        "checkpoint",
        delivery_url,
        f"{delivery_url}/proof",
    ]
    for path in (*paths, "dead-letters/preview?channel=email&cause=uncertain"):
        assert page.goto(home_url + path).ok
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_background_follows_preferred_color_scheme(page):
    def get_background_brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert get_background_brightness("dark") < 64 < 192 < get_background_brightness("light")
