"""The page at GET / and the replay's report, in headless Chromium."""

import json
import os
import shutil
import subprocess

import pytest

from tests.servers.conftest import new_server, on
from tests.support.client import lmi, post, running
from tests.support.servers import free_port
from tests.support.targets import answering, captured, write_lines

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=\"document.title='ran'\">"


def in_chromium(visit):
    """Call `visit(page, expect)`, on a thread, since Playwright needs an event loop of its own."""
    from concurrent.futures import ThreadPoolExecutor

    from playwright.sync_api import expect, sync_playwright

    def run():
        expect.set_options(timeout=30_000)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"),
                args=["--disable-quic", "--no-proxy-server"],
            )
            page, seen = browser.new_page(), {"urls": [], "errors": []}
            page.on("request", lambda request: seen["urls"].append(request.url))
            page.on("pageerror", lambda error: seen["errors"].append(error))
            visit(page, expect)
            page.set_viewport_size({"width": 360, "height": 700})
            assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
            assert not page.locator("img").count() and page.title() != "ran" and not seen["errors"]
            return seen["urls"]

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def test_the_page(tiny, tmp_path):
    options = {"api_key": "user", "admin_key": "admin", "tenant_max_running": 1}
    key = {"Authorization": "Bearer user"}

    def visit(page, expect):
        page.goto(server.url)
        expect(page.locator("#batch-error")).to_contain_text("send the admin key")
        page.get_by_label("API key").fill("user")
        page.get_by_label("Admin key").fill("admin")
        expect(page.locator("#adapters")).to_contain_text("aloaded0")
        page.get_by_label("Adapter").select_option("a")
        page.get_by_label("Text").fill(MARKUP)
        page.get_by_role("button", name="Copy as curl").click()
        curl = ["bash", "-c", page.locator("#curl").inner_text() + " -sf --noproxy '*'"]
        copied = subprocess.run(curl, env={**os.environ, "API_KEY": "user"}, capture_output=True)
        assert b'"model":"a"' in copied.stdout and copied.stdout.endswith(b"[DONE]\n\n")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#facts")).to_contain_text("finished as stop")
        expect(page.locator(".assistant")).to_have_text(f"11:{MARKUP}")

        page.get_by_label("Extra options").fill('{"top_p": 7}')
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#error")).to_contain_text("400: top_p must be")

        held = lmi("Secret", stream=True, adapters="a", custom_data={"hang_at": 4})
        with running(server, held, {**key, "X-Request-Id": MARKUP}):
            page.get_by_role("button", name="Clear").click()
            page.get_by_label("Kind").select_option("prompt")
            page.get_by_label("Extra options").fill('{"custom_data": {"hang_at": 5}}')
            page.get_by_role("button", name="Send").click()
            expect(page.locator("#running td")).to_contain_text(["0", "%3Cimg", "a", "7", "4 / 8"])
            expect(page.locator("#waiting .own")).to_be_visible()
            view = server.http.get("/batch", headers={"Authorization": "Bearer admin"}).text
            assert "Secr" not in view and server.http.get("/batch", headers=key).status_code == 401
        expect(page.locator(".assistant")).to_have_text("11:<i")  # it is still streaming
        expect(page.locator("#running .own td").first).to_have_text("0")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#running tr")).to_have_count(0)

    with new_server(tiny, tmp_path, "native", "async", "scripted", **options) as server:
        assert all(url.startswith(server.url) for url in in_chromium(visit))
        assert post(server, lmi("Hi"), path="/").status == 401


@on("native-async-scripted")
def test_the_report(run, server, tmp_path):
    body, file, report = (
        lmi(f"Say {MARKUP}", 99, stream=True),
        tmp_path / "<i>.jsonl",
        tmp_path / "r.html",
    )
    old = post(server, {**body, "custom_data": {"say": "Say </pre>"}}).body
    file.write_text("\n".join([captured(body, old), json.dumps({"inputs": "a", MARKUP: 1}), "{"]))
    assert run("replay", file, server.url, "--report", report).code == 1

    def visit(page, expect):
        page.goto(report.as_uri())
        expect(page.locator("h1")).to_contain_text("2 of 2")
        sides = page.locator("details").first.locator(".pair pre")
        expect(sides).to_have_text(["Say </pre>", f"Say {MARKUP}"])
        expect(sides.locator("mark").first).to_have_text("/pre>")
        expect(page.locator("figure h3")).to_have_text(["Latency", "Time to first token"])
        assert page.locator("rect").count() == 2 and not page.locator("i").count()

    assert in_chromium(visit) == [report.as_uri()]


def test_the_report_shows_where_which_and_whose(run, tmp_path):
    def answer(body):
        return {"generated_text": "word " * 1000 + body["adapters"]}

    names = ["right", "wrong"] * 26
    lines = [captured({"adapters": name}, answer({"adapters": "right"})) for name in names]
    file, down = write_lines(tmp_path / "c.jsonl", lines), f"http://127.0.0.1:{free_port()}"
    reports = [tmp_path / f"{name}.html" for name in ("differs", "down", "both")]
    with answering(answer) as target:
        for report, against in zip(reports, ("", down, target.url), strict=True):
            run("replay", file, target.url, "--against", against, "--report", report)

    def visit(page, expect):
        page.goto(reports[0].as_uri())
        marks = page.locator("details").first.locator("mark")
        expect(marks).to_have_text(["right", "wrong"])
        marks.first.scroll_into_view_if_needed()
        expect(marks.last).to_be_in_viewport()
        numbers = ", ".join(map(str, range(2, 53, 2)))
        expect(page.locator(".places")).to_have_text(f"{file}:{numbers}")
        expect(page.locator("#adapters td")).to_have_text(["26", "26", "wrong", "0", "26", "right"])

        page.goto(reports[1].as_uri())
        for fact in ("--against", down, "refused"):
            expect(page.locator("h2").last).to_contain_text(fact)

        page.goto(reports[2].as_uri())
        expect(page.locator("figure b")).to_have_text(["Before", "Now"])
        fills = page.eval_on_selector_all("rect", "all => all.map(x => getComputedStyle(x).fill)")
        names = page.eval_on_selector_all("figure b", "b => b.map(x => getComputedStyle(x).color)")
        assert set(fills) == set(names) and len(set(names)) == 2
        counts = [int(title.split()[0]) for title in page.locator("rect title").all_text_contents()]
        assert sum(counts) == 2 * 52
        for plot in page.locator("svg").all():
            assert {"0", str(max(counts))} <= set(plot.locator("text").all_text_contents())

    in_chromium(visit)
