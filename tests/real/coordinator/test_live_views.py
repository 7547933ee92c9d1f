"""The page in headless Chromium, against known traffic and faults, and `fleetctl top` in tmux."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.engine import LAST_CHUNK, MODEL, SSE_HEAD, Engine, chunk, event, expected_text
from tests.support.fleet import FLEETCTL, Fleet, wait_until

pytestmark = pytest.mark.real
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
SMALL, LARGE = "meta-llama/Meta-Llama-3-8B", "meta-llama/Meta-Llama-3-70B"
ON_DEMAND = "org/on-demand"
TOKEN = "token-of-the-page-test"
KEY, SLOW_KEY = "key-of-the-red-team", "key-of-the-slow-team"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def engines():
    with Engine(MODEL, MARKUP, gap=0.005) as first, Engine(gap=0.005) as second, Engine(SMALL, LARGE) as llama:
        yield first, second, llama


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, engines):
    command = [sys.executable, "-m", "tests.support.engine", "--port", "{port}", "--model", ON_DEMAND]
    config = {
        "upstreams": [engine.url for engine in engines],
        "engines": [{"name": "rare", "command": command, "models": [ON_DEMAND], "min_replicas": 0}],
        "api_keys": [{"name": "red", "key": KEY}, {"name": "slow", "key": SLOW_KEY, "requests_per_minute": 1}],
        "admin_token": TOKEN,
    }
    with Fleet(tmp_path_factory.mktemp("fleet"), config=config) as fleet:
        fleet.http.headers.update({"authorization": f"Bearer {KEY}", "connection": "close"})
        yield fleet


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "install Debian's chromium"
    with sync_playwright() as playwright:
        # Under these names the port is not a loopback one, and so needs the token. No other name resolves.
        rules = "MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        arguments = ["--no-proxy-server", f"--host-resolver-rules={rules}"]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def page(fleet, browser):
    """Also checks that no script fails, that names stay text, and that nothing comes from another host."""
    errors, fetched = [], []
    with browser.new_context(viewport={"width": 1500, "height": 1000}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: fetched.append(request.url))
        assert "default-src 'none'" in page.goto(fleet.admin_url).headers["content-security-policy"]
        expect(page.locator("#models")).to_contain_text(MARKUP)
        yield page
        assert page.locator("img, b").count() == 0
    assert [error for error in errors if "Failed to load resource" not in str(error)] == []
    assert all(url.startswith(fleet.admin_url) for url in fetched)


def ask(fleet, model=MODEL, headers=None, **fields):
    body = {"model": model, "prompt": "a b c " * 200, "stream": True, **fields}
    return fleet.http.post("/v1/completions", json=body, headers=headers)


def cell(page, table, key, column):
    return page.locator(f'#{table} tr[data-key="{key}"] td[data-label="{column}"]')


def figure(page, chart):
    return page.locator(f'#charts [data-key="{chart}"] .figure span')


def number(locator):
    """The first figure in it, with a time in seconds. NaN for a dash."""
    found = re.match(r"([\d.,]+)( ms)?", locator.inner_text())
    return float(found[1].replace(",", "")) / (1000 if found[2] else 1) if found else float("nan")


def sign_in(page, token=TOKEN):
    page.get_by_label("Admin token").fill(token)
    page.keyboard.press("Enter")


def paced(first_token, per_second, seconds):
    """A stream that keeps to the clock, and reports no usage."""

    def script(visit):
        visit.send(SSE_HEAD)
        start = time.monotonic() + first_token
        for count in range(round(per_second * seconds)):
            if visit.wait_for_hang_up(max(0, start + count / per_second - time.monotonic())):
                return
            visit.send(chunk(event({"choices": [{"index": 0, "text": " w", "finish_reason": None}]})))
        last = event({"choices": [{"index": 0, "text": "", "finish_reason": "length"}]})
        visit.send(chunk(last + b"data: [DONE]\n\n") + LAST_CHUNK)

    return script


def test_rates_and_percentiles_are_those_of_the_traffic_and_the_rest_is_unknown(fleet, engines, page):
    expect(page.locator("#state")).to_have_text("ready")
    for chart in "first_token", "duration", "cache":
        expect(figure(page, chart)).to_have_text("–")
    engines[2].scripts.extend([paced(1.1, 170, 14)] * 3)
    with ThreadPoolExecutor(3) as pool:
        streams = [pool.submit(ask, fleet, LARGE) for _ in range(3)]
        wait_until(lambda: number(figure(page, "tokens")) > 480, "tokens to count as they flow")
        assert not any(stream.done() for stream in streams)
        assert number(figure(page, "tokens")) == pytest.approx(510, rel=0.1)
        assert number(cell(page, "models", LARGE, "Tokens/s")) == pytest.approx(510, rel=0.1)
        expect(figure(page, "load")).to_have_text("3")
    assert number(figure(page, "first_token")) == pytest.approx(1.1, rel=0.1)
    expect(page.locator('[data-key="first_token"] .legend')).to_have_text(re.compile(r"p99 1\.[012]\d? s"))
    assert number(figure(page, "inter_token")) == pytest.approx(1 / 170, rel=0.15)
    expect(cell(page, "models", SMALL, "Tokens/s")).to_have_text("0")

    engines[2].scripts.append(lambda visit: visit.wait_for_hang_up(1.5) or visit.send_json({"choices": []}))
    seconds = ask(fleet, SMALL, stream=False).elapsed.total_seconds()
    whole = cell(page, "models", SMALL, "Last byte p50 / p99")
    expect(whole).not_to_have_text("–")
    assert number(whole) == pytest.approx(seconds, rel=0.1)
    expect(cell(page, "models", SMALL, "First token p50 / p99")).to_have_text("–")
    expect(figure(page, "cache")).to_have_text("–")
    ask(fleet)
    expect(figure(page, "cache")).to_have_text("0%")


def test_a_model_that_is_down_turns_the_header_red_and_leaves_a_record(engines, page):
    engines[2].__exit__()
    expect(page.locator("#state")).to_have_text("model down")
    expect(page.locator("header.bad")).to_contain_text(f"{LARGE} is unavailable")
    expect(cell(page, "models", LARGE, "Healthy replicas")).to_have_text("0 of 1")
    engines[2].__enter__()
    expect(page.locator("header.good #state")).to_have_text("ready")
    expect(page.locator("#events")).to_contain_text(f"Model {LARGE} is ready again after")


def test_failures_are_counted_once_by_cause_and_can_be_opened(fleet, engines, page):
    for _ in range(12):
        ask(fleet, "nope")
    fleet.http.post("/v1/completions", content=b"{")
    for _ in range(3):
        ask(fleet, headers={"authorization": f"Bearer {SLOW_KEY}"})
    engines[0].scripts.append(lambda visit: visit.send_json({"error": {"message": MARKUP}}, 500))
    failed = ask(fleet, MARKUP, {"x-request-id": MARKUP}).headers["x-fleet-request-id"]
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            body = {"model": MODEL, "prompt": "a", "stream": True, "max_tokens": 10_000}
            stack.enter_context(fleet.http.stream("POST", "/v1/completions", json=body))
        for pid in fleet.pids("frontend"):
            os.kill(pid, signal.SIGKILL)

    totals = {"404 model_not_found": 12, "400 bad_request": 1, "429 rate_limit": 2, "500 engine_error": 1}
    for key, total in (totals | {"502 frontend_lost": 2}).items():
        expect(cell(page, "causes", key, "Total")).to_have_text(str(total))
    expect(page.locator("#failure-totals")).to_contain_text("18 failed")
    expect(page.locator("header.bad")).to_contain_text(re.compile(r"18 of \d+ requests failed.*404"))
    expect(page.locator("#failures tbody tr")).to_have_count(18)
    expect(page.locator("#events")).to_contain_text("SIGKILL")

    page.get_by_role("button", name="The engine answered with an error").click()
    expect(page.locator("#failures tbody tr")).to_have_count(1)
    page.locator("#failures").get_by_role("button", name=failed).click()
    expect(page.locator("#explanation dd", has_text=MARKUP)).to_have_count(3)  # the message, the model and the id
    expect(page.locator("#explanation")).to_contain_text("500: The engine answered with an error")
    fleet.wait_ready()


def test_a_list_says_when_it_is_paused_and_a_selection_stays(fleet, page):
    sent = ask(fleet, headers={"x-request-id": "my/own id"}).headers
    page.locator("#requests").get_by_role("button", name=sent["x-fleet-request-id"]).hover()
    expect(page.locator("#requests-note")).to_contain_text("paused")
    page.fill("#lookup", "my/own id")
    page.press("#lookup", "Enter")
    expect(page.locator("#explanation tr.chosen")).to_contain_text(sent["x-fleet-worker"])
    expect(page.locator("#explanation .legend")).to_contain_text(re.compile("queue.*prefill.*decode"))
    page.keyboard.press("Escape")

    pid = str(fleet.pids("coordinator")[0])
    cell(page, "processes", f"coordinator {pid}", "Pid").select_text()
    page.mouse.move(0, 0)
    for _ in range(2):
        expect(page.locator("#requests")).to_contain_text(ask(fleet).headers["x-fleet-request-id"])
    assert page.evaluate("getSelection().toString()").strip() == pid


def test_charts_and_events_outlast_the_page_and_the_coordinator(fleet, page):
    def charted_points():
        return page.locator('[data-key="tokens"] path.line').get_attribute("d").count(",")

    wait_until(lambda: charted_points() >= 3, "some points")
    points = charted_points()
    oldest_event = page.locator("#events tbody tr").last.inner_text()
    os.kill(coordinator := fleet.pids("coordinator")[0], signal.SIGSTOP)
    try:
        expect(page.locator("header.bad #state")).to_have_text("no contact")
        expect(page.locator("#problems")).to_contain_text(re.compile(r"does not answer.*contact was at \d\d:\d\d"))
    finally:
        os.kill(coordinator, signal.SIGKILL)
    expect(page.locator("#events")).to_contain_text("coordinator was killed")
    page.reload()
    assert charted_points() >= points
    assert page.locator("#events tbody tr").last.inner_text() == oldest_event


def test_the_token_is_asked_for_in_a_form_and_allows_changes_by_keyboard(fleet, engines, page):
    def press(name, *, confirm=True):
        page.get_by_role("button", name=name, exact=True).press("Enter")
        if confirm:
            page.keyboard.press("Shift+Tab")
            page.keyboard.press("Enter")

    press(f"Load {ON_DEMAND}", confirm=False)
    sign_in(page, "wrong")
    expect(page.locator("#token-error")).to_have_text("That is not the admin token.")
    assert fleet.pids("engine") == []
    sign_in(page)
    expect(cell(page, "models", ON_DEMAND, "State")).to_have_text("ready")
    (pid,) = fleet.pids("engine")
    name = next(process["name"] for process in fleet.status()["processes"] if process["pid"] == pid)

    press(f"Log {name}", confirm=False)
    expect(page.locator("#log")).to_contain_text("listening on")
    page.keyboard.press("Escape")
    press(f"Restart {name}")
    expect(page.locator("#notice")).to_contain_text(f"{name} is restarted.")
    assert pid not in fleet.pids("engine")
    press(f"Unload {ON_DEMAND}")
    expect(cell(page, "models", ON_DEMAND, "State")).to_have_text("unloaded")

    worker = engines[1].url.removeprefix("http://")
    press(f"Drain {worker}")
    expect(cell(page, "workers", worker, "State")).to_have_text("draining")
    press(f"Resume {worker}", confirm=False)
    expect(cell(page, "workers", worker, "State")).to_have_text("healthy")


def test_another_site_cannot_use_the_page_of_an_operator_who_is_signed_in(fleet, engines, page):
    page.get_by_role("button", name="Sign in").click()
    sign_in(page)
    expect(page.locator("#session")).to_have_text("Sign out")
    worker = engines[1].url.removeprefix("http://")
    seen = [len(engine.seen) for engine in engines]
    other = page.context.new_page()
    other.goto(f"{engines[0].url}/health")
    script = """async ([url, key]) => {
        const body = JSON.stringify({model: "words", messages: [{role: "user", content: "hi"}]});
        const headers = {"x-fleet-page": "1", "x-fleet-api-key": key};
        const attempt = (mode) => fetch(url, {method: "POST", body, headers, mode, credentials: "include"});
        return [(await attempt("no-cors")).type, await attempt("cors").catch(() => "refused")];
    }"""
    for path in f"/workers/{worker}/drain", "/chat":
        assert other.evaluate(script, [fleet.admin_url + path, KEY]) == ["opaque", "refused"]
    assert {each["state"] for each in fleet.status()["workers"] if each["id"] == worker} == {"healthy"}
    assert [len(engine.seen) for engine in engines] == seen


def test_the_chat_box_needs_an_api_key_and_counts_in_that_keys_usage(page):
    page.get_by_role("button", name="Sign in").click()
    sign_in(page)
    expect(page.locator("#session")).to_have_text("Sign out")
    page.select_option("#chat-model", SMALL)
    page.fill("#chat-text", MARKUP)
    page.press("#chat-text", "Enter")
    expect(page.locator("#chat-log")).to_contain_text("401: An API key is needed")
    page.fill("#chat-key", KEY)
    page.select_option("#chat-model", LARGE)
    row = page.locator("#usage tr", has_text=LARGE).filter(has_text="red")
    page.press("#chat-text", "Enter")
    expect(page.locator("#chat-log .answer").last).to_have_text(expected_text(MARKUP, 512))

    def used():
        days = page.request.get(f"{page.url}usage").json()["usage"]
        return sum(day["completion_tokens"] for day in days if (day["key"], day["model"]) == ("red", LARGE))

    wait_until(lambda: number(row.locator('[data-label="Completion"]')) == used() >= 512, "the key's usage")


def test_beyond_loopback_a_phone_signs_in_and_shows_whole_names(fleet, browser):
    with browser.new_context(viewport={"width": 360, "height": 740}, is_mobile=True, has_touch=True) as context:
        page = context.new_page()
        assert page.goto(f"http://fleet.test:{fleet.admin_port}/").status == 401
        expect(page.locator("#state")).to_have_text("signed out")
        expect(page.locator("#models tr")).to_have_count(0)
        sign_in(page)
        for name in SMALL, LARGE:
            title = cell(page, "models", name, "Model")
            expect(title).to_have_text(name)
            assert title.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
        expect(page.locator("#events tbody tr").first).to_be_attached()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_top_follows_the_fleet_and_gives_the_terminal_back(fleet, tmp_path):
    def tmux(*arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-S", str(tmp_path / "tmux"), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def shows(pattern):
        return re.search(pattern, tmux("capture-pane", "-p"))

    top = shlex.join([FLEETCTL, "top", "--interval", "0.2", "--run-dir", str(fleet.run_dir)])
    top = f"env -u LINES -u COLUMNS {top}"  # The test runner's own would hide the window's size.
    tmux("new-session", "-d", "-x", "100", "-y", "50", f"{top}; echo left with $?; stty -a; cat")
    try:
        wait_until(lambda: shows(r"(?s)Fleet .*MODEL.*healthy.*frontend-1"), "the first view")
        wait_until(lambda: ask(fleet) and shows(r"first token +p50 \d"), "a latency")
        tmux("send-keys", "q")
        wait_until(lambda: shows(r"(?s)left with 0.* icanon .* echo "), "the terminal's own modes")
        assert not shows("WORKER")
    finally:
        print(tmux("capture-pane", "-p"))  # shown if the test fails
        tmux("kill-server")
