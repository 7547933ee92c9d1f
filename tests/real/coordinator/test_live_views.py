"""The page in headless Chromium, and `fleetctl top` in tmux."""

import os
import re
import shlex
import shutil
import signal
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.engine import MODEL, Engine
from tests.support.fleet import FLEETCTL, Fleet, wait_until

pytestmark = pytest.mark.real
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
TOKEN = "token-of-the-page-test"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Engine(MODEL, MARKUP, gap=0.005) as first, Engine(gap=0.005) as second:
        config = {"upstreams": [first.url, second.url], "admin_token": TOKEN}
        with Fleet(tmp_path_factory.mktemp("fleet"), config=config) as fleet:
            yield fleet


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "install Debian's chromium"
    with sync_playwright() as playwright:
        # Under this name the port is not a loopback one, and so needs the token.
        arguments = ["--no-proxy-server", "--host-resolver-rules=MAP fleet.test 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


def ask(fleet, model=MODEL):
    reply = fleet.http.post("/v1/completions", json={"model": model, "prompt": "a b c " * 200, "stream": True})
    return reply.raise_for_status().headers


def test_the_page_shows_a_live_fleet_as_text_and_loads_nothing_else(fleet, browser):
    page, errors, fetched = browser.new_page(), [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: fetched.append(request.url))
    assert "default-src 'none'" in page.goto(fleet.admin_url).headers["content-security-policy"]
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#workers tbody tr")).to_have_count(2)
    expect(page.locator("#workers")).to_contain_text(MARKUP)

    figure = page.locator("#charts section", has_text="Time to first token").locator(".figure")
    wait_until(lambda: ask(fleet) and re.match(r"[\d.]+ m?s", figure.inner_text()), "a charted latency")
    assert page.locator("#charts path.line").count() >= 6

    sent = ask(fleet)
    page.get_by_role("button", name=sent["x-fleet-request-id"]).click()
    expect(page.locator("#explanation tr.chosen")).to_contain_text(sent["x-fleet-worker"])
    expect(page.locator("#explanation tbody tr")).to_have_count(2)
    expect(page.locator("#explanation .legend")).to_contain_text(re.compile("queue.*prefill.*decode"))

    page.fill("#lookup", ask(fleet, MARKUP)["x-fleet-request-id"])
    page.press("#lookup", "Enter")
    expect(page.locator("#explanation")).to_contain_text(MARKUP)

    os.kill(fleet.pids("frontend")[0], signal.SIGKILL)
    expect(page.locator("#restarts")).to_contain_text("SIGKILL")
    assert page.locator("img, b").count() == 0 and errors == []
    assert all(url.startswith(fleet.admin_url) for url in fetched)

    os.kill(coordinator := fleet.pids("coordinator")[0], signal.SIGSTOP)
    expect(page.locator("#state")).to_have_text("no answer")
    os.kill(coordinator, signal.SIGKILL)
    expect(page.locator("#restarts")).to_contain_text("coordinator")
    expect(page.locator("#state")).to_have_text("ready")
    page.close()


def test_beyond_loopback_the_page_takes_the_token_as_a_password(fleet, browser):
    url = f"http://fleet.test:{fleet.admin_port}/"
    with browser.new_context(http_credentials={"username": "any", "password": "wrong"}) as context:
        assert context.new_page().goto(url).status == 401
    with browser.new_context(http_credentials={"username": "any", "password": TOKEN}) as context:
        page = context.new_page()
        page.goto(url)
        expect(page.locator("#workers tbody tr")).to_have_count(2)


def test_top_follows_the_fleet_and_gives_the_terminal_back(fleet, tmp_path):
    def tmux(*arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-S", str(tmp_path / "tmux"), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def shows(pattern):
        return re.search(pattern, tmux("capture-pane", "-p"))

    top = shlex.join([FLEETCTL, "top", "--interval", "0.2", "--run-dir", str(fleet.run_dir)])
    tmux("new-session", "-d", "-x", "100", "-y", "30", f"{top}; echo left with $?; stty -a; cat")
    try:
        wait_until(lambda: shows(r"(?s)Fleet +ready.*healthy.*frontend-1"), "the first view")
        wait_until(lambda: ask(fleet) and shows(r"first token +p50 \d"), "a latency")
        tmux("send-keys", "q")
        wait_until(lambda: shows(r"(?s)left with 0.* icanon .* echo "), "the terminal's own modes")
        assert not shows("WORKER")
    finally:
        tmux("kill-server")
