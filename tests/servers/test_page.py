"""The page at GET / and the replay's report, in headless Chromium."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers.conftest import new_server
from tests.support.client import lmi, post, running
from tests.support.servers import eventually, free_port
from tests.support.targets import answering, captured, write_lines

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=\"document.title='ran'\">"
USER, ADMIN = {"Authorization": "Bearer user"}, {"Authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def chromium():
    """Call `visit(page, expect)` on one thread, since Playwright needs an event loop of its own."""
    from playwright.sync_api import expect, sync_playwright

    def launch():
        expect.set_options(timeout=30_000)
        return stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-quic", "--no-proxy-server"]
        )

    def in_a_new_page(visit):
        with browser.new_page(viewport={"width": 1280, "height": 720}) as page:
            urls, errors = [], []
            page.on("request", lambda request: urls.append(request.url))
            page.on("pageerror", lambda error: errors.append(error))
            visit(page, expect)
            page.set_viewport_size({"width": 360, "height": 700})
            assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
            assert not page.locator("img").count() and page.title() != "ran" and not errors
            return urls

    stack = contextlib.ExitStack()
    with ThreadPoolExecutor(1) as pool:
        try:
            browser = pool.submit(launch).result()
            yield lambda visit: pool.submit(in_a_new_page, visit).result()
        finally:
            pool.submit(stack.close).result()


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    options = {
        "api_key": "user",
        "admin_key": "admin",
        "tenant_header": "X-Tenant",
        "max_rolling_batch_size": 4,
        "adapter_roots": tiny.a.parent,
        "adapter_store_refresh": 0.1,
    }
    folder = tmp_path_factory.mktemp("model")
    with new_server(tiny, folder, "native", "async", "scripted", **options) as server:
        yield server


@pytest.fixture
def on_the_page(server, chromium):
    """Like `chromium`, but the page is open and has both keys."""

    def open_and(visit):
        def whole(page, expect):
            page.goto(server.url)
            page.get_by_label("API key").fill("user")
            page.get_by_label("Admin key").fill("admin")
            page.get_by_text("Keys", exact=True).click()
            visit(page, expect)

        assert all(url.startswith(server.url) for url in chromium(whole))

    return open_and


def click(page, name):
    page.get_by_role("button", name=name).click()


def send(page, text, options="{}"):
    """Return the body that the browser sent."""
    page.get_by_label("Text").fill(text)
    page.get_by_label("Extra options").fill(options)
    with page.expect_request("**/completions") as sent:
        click(page, "Send")
    return sent.value.post_data


def copied(page):
    """Run the copied command. Return the words that the shell made of it, and what it printed."""
    click(page, "Copy as curl")
    command = page.locator("#curl").text_content()
    script = f"printf '%s\\0' {command}; {command} -sf --noproxy '*'"
    done = subprocess.run(
        ["bash", "-c", script], env={**os.environ, "API_KEY": "user"}, capture_output=True
    )
    *words, printed = done.stdout.decode().split("\0")
    return words, printed


def holding(server, headers=None, **parameters):
    body = lmi("Secret", stream=True, custom_data={"hang_at": 4}, **parameters)
    return running(server, body, {**USER, **(headers or {})})


def version_of(server, name):
    answer = post(server, lmi("Hi", adapters=name), USER)
    return answer.attributes["adapter_version"]


def test_a_missing_key_and_a_wrong_one_are_told_apart(server, chromium):
    def visit(page, expect):
        page.goto(server.url)
        for kind, key, alert in (("API", "user", "choices"), ("admin", "admin", "batch")):
            field, said = page.get_by_label(f"{kind} key"), page.locator(f"#{alert}-error")
            expect(said).to_contain_text(f"This needs the {kind} key. Type it under Keys")
            for wrong in ("wrong", "ключ"):
                field.fill(wrong)
                field.blur()
                expect(said).to_contain_text(f"{kind} key was not accepted. Type it again under")
            field.fill(key)
            field.blur()
            expect(said).to_be_hidden()
        page.get_by_label("API key").fill("wrong")
        send(page, "Hi")
        expect(page.locator("#error")).to_contain_text("The API key was not accepted")

    chromium(visit)
    assert post(server, lmi("Hi"), path="/").status == 401
    assert server.http.get("/batch", headers=USER).status_code == 401


def test_the_request_is_what_the_screen_shows(server, on_the_page):
    def visit(page, expect):
        facts, stop = page.locator(".facts").last, page.get_by_role("button", name="Stop")
        page.get_by_label("Adapter").select_option("a")
        numbers = '"seed": 12345678901234567, "temperature": 1.0'
        body = send(page, MARKUP, f"{{{numbers}}}")
        assert numbers in body
        expect(facts).to_contain_text("finished as stop")
        expect(facts).to_contain_text(f"answered by a, version {version_of(server, 'a')}")
        expect(page.locator(".assistant")).to_have_text(f"11:{MARKUP}")
        words, printed = copied(page)
        assert words[-1] == body and '"model":"a"' in printed and printed.endswith("[DONE]\n\n")

        send(page, "Refused", '{"top_p": 7}')
        expect(page.locator("#error")).to_contain_text("400: top_p must be")
        send(page, "Stopped at once", '{"custom_data": {"hang_at": 0}}')
        stop.click()
        send(page, "Stopped", '{"custom_data": {"hang_at": 7}}')
        expect(page.locator(".assistant").last).to_have_text("11:Stop")
        expect(page.locator("#running .own td").nth(3)).to_have_text("a")
        stop.click()
        expect(page.locator("#running tr")).to_have_count(0)
        send(page, "Broken", '{"custom_data": {"fail_at": 5}}')
        expect(facts).to_contain_text("failed")

        page.get_by_label("Kind").select_option("prompt")
        assert json.loads(send(page, "Alone", '{"stream": false}'))["stream"] is False
        expect(page.locator(".user, .assistant")).to_have_text(["Alone", "11:Alone"])
        page.get_by_label("Kind").select_option("chat")
        page.get_by_label("Text").fill("go on")
        draft = copied(page)[0][-1]
        assert send(page, "go on", '{"stream": false}') == draft
        said = [MARKUP, f"11:{MARKUP}", "Stopped", "11:Stop", "Broken", "11:Br", "go on"]
        assert [message["content"] for message in json.loads(draft)["messages"]] == said
        expect(page.locator(".user, .assistant")).to_have_text([*said, "11:go on"])

        page.get_by_label("Extra options").fill('{"messages": []}')
        click(page, "Send")
        expect(page.locator("#error")).to_contain_text('cannot have "messages"')
        click(page, "Clear")
        assert len(json.loads(send(page, "Anew"))["messages"]) == 1

    on_the_page(visit)


def test_the_newest_reply_is_in_view(on_the_page):
    def visit(page, expect):
        for number in range(6):
            if number == 5:
                page.set_viewport_size({"width": 360, "height": 600})
            send(page, f"{number}\n" * 12)
            expect(page.locator(".facts").last).to_contain_text("finished")
            expect(page.locator(".facts").last).to_be_in_viewport(ratio=0.9)
        expect(page.locator(".facts").last).to_contain_text("answered by the base model")

    on_the_page(visit)


def test_names_are_shown_as_they_are_and_can_be_selected(server, on_the_page):
    def visit(page, expect):
        cells = page.locator("#running td")
        with holding(server, {"X-Request-Id": MARKUP, "X-Tenant": "Acme Café".encode()}):
            expect(cells).to_have_text(["0", MARKUP, "Acme Café", "(base)", "", "7", "4 / 8"])
            assert "Secr" not in server.http.get("/batch", headers=ADMIN).text
            cells.nth(1).click(click_count=3)
        eventually(lambda: not server.http.get("/batch", headers=ADMIN).json()["running"])
        for _ in range(2):
            page.wait_for_event("requestfinished")
        expect(page.locator("#paused")).to_be_visible()
        assert page.evaluate("() => String(getSelection())").strip() == MARKUP
        page.locator("h1").click()
        expect(cells).to_have_count(0)

    on_the_page(visit)


def test_those_in_the_engines_own_queue_are_waiting(server, on_the_page):
    def view():
        return server.http.get("/batch", headers=ADMIN).json()

    def visit(page, expect):
        with ThreadPoolExecutor(4) as pool, contextlib.ExitStack() as stack:
            for number in range(4):
                stack.enter_context(holding(server, {"X-Request-Id": f"early-{number}"}))
            for number in range(4):  # a full engine would give these no token either
                body = {**lmi("Hi", custom_data={"hang_at": 0}), "request_id": f"late-{number}"}
                pool.submit(post, server, body, USER)
                stack.callback(post, server, {"abort": f"late-{number}"}, USER)
                eventually(lambda count=number + 1: len(view()["waiting"]) == count)
            for table, word, column in (("running", "early", 2), ("waiting", "late", 1)):
                ids = page.locator(f"#{table} td:nth-child({column})")
                expect(ids).to_have_text([f"{word}-{number}" for number in range(4)])
            expect(page.locator("#running-count")).to_have_text("4 of 4")
            expect(page.locator("#waiting-count")).to_have_text("4")

    on_the_page(visit)


def test_a_replaced_or_deleted_version_has_a_row_while_it_runs(server, tiny, on_the_page):
    def change(method, path, **body):
        server.http.request(method, path, json=body, headers=ADMIN).raise_for_status()

    def visit(page, expect):
        name = "my (new) one"
        cells = page.locator("#adapters tr", has_text=name).locator("td:visible")
        change("POST", "/adapters", name=name, src=str(tiny.b))
        page.get_by_label("Adapter").select_option(name)
        old = version_of(server, name)
        server.http.post(f"/adapters/{name}/update", json={"src": str(tiny.base)}, headers=ADMIN)
        expect(cells.last).to_contain_text("its last replacement was refused")
        with holding(server, adapters=name):
            change("POST", f"/adapters/{name}/update", src=str(tiny.c))
            new = version_of(server, name)
            assert old != new
            expect(cells).to_have_text([name, new, "loaded", "0", name, old, "replaced", "1"])
            send(page, "Hi", '{"custom_data": {"hang_at": 4}}')
            expect(page.locator(".assistant")).to_have_text("33:H")
            expect(page.locator(".facts")).to_contain_text(f"answered by {name}, version {new}")
            change("DELETE", f"/adapters/{name}")
            first, second = sorted((old, new))
            expect(cells).to_have_text([name, first, "deleted", "1", name, second, "deleted", "1"])
            expect(page.locator("#running td:nth-child(4)")).to_have_text([name, name])
            expect(page.locator("#running td:nth-child(5)")).to_have_text([old, new])
            click(page, "Stop")
        expect(cells).to_have_count(0)
        expect(page.locator("#adapter option:checked")).to_have_text(f"{name} (gone)")

    on_the_page(visit)


def test_an_alias_is_listed_and_can_be_chosen(server, on_the_page):
    def roll(shares):
        (server.model_dir / "draft").write_text(json.dumps(shares))
        (server.model_dir / "draft").replace(server.model_dir / "adapters" / "support.json")

    def visit(page, expect):
        cells = page.locator("#aliases td:visible")
        roll({"a": 3, "": 1})
        expect(cells).to_have_text(["support", "75% a 25% (base)"])
        roll({"a": 1, "b": 1})
        expect(cells).to_have_text(["support", "50% a 50% b"])
        roll({"missing": 1})
        expect(cells).to_have_text(["support", "50% a 50% b", re.compile(r"missing.* is not regi")])
        page.get_by_label("Adapter").select_option(label="support (alias)")
        send(page, "Hi")
        facts = page.locator(".facts")
        expect(facts).to_contain_text("finished")
        name = {"11:Hi": "a", "22:Hi": "b"}[page.locator(".assistant").text_content()]
        expect(facts).to_contain_text(f"answered by {name}, version {version_of(server, name)}")
        words, printed = copied(page)
        assert f"X-Request-Id: {facts.text_content().split()[0]}" in words
        records = [json.loads(line[6:]) for line in printed.splitlines() if line[6:7] == "{"]
        again = "".join(record["choices"][0]["delta"].get("content") or "" for record in records)
        expect(page.locator(".assistant")).to_have_text(again)

    on_the_page(visit)


def test_the_report(run, server, chromium, tmp_path):
    body, file, report = (
        lmi(f"Say {MARKUP}", 99, stream=True),
        tmp_path / "<i>.jsonl",
        tmp_path / "r.html",
    )
    old = post(server, {**body, "custom_data": {"say": "Say </pre>"}}, USER).body
    file.write_text("\n".join([captured(body, old), json.dumps({"inputs": "a", MARKUP: 1}), "{"]))
    key = ("--api-key", "user")
    assert run("replay", file, server.url, *key, "--report", report).code == 1

    def visit(page, expect):
        page.goto(report.as_uri())
        expect(page.locator("h1")).to_contain_text("2 of 2")
        sides = page.locator("details").first.locator(".pair pre")
        expect(sides).to_have_text(["Say </pre>", f"Say {MARKUP}"])
        expect(sides.locator("mark").first).to_have_text("/pre>")
        expect(page.locator("figure h3")).to_have_text(["Latency", "Time to first token"])
        assert page.locator("rect").count() == 2 and not page.locator("i").count()

    assert chromium(visit) == [report.as_uri()]


def test_the_report_shows_where_which_and_whose(run, chromium, tmp_path):
    def answer(body):
        return {"generated_text": "word\n" * 1000 + body["adapters"]}

    names = ["right", "wrong"] * 26
    lines = [captured({"adapters": name}, answer({"adapters": "right"})) for name in names]
    file, down = write_lines(tmp_path / "c.jsonl", lines), f"http://127.0.0.1:{free_port()}"
    reports = [tmp_path / f"{name}.html" for name in ("differs", "down", "both", "behind")]
    why = f"{down} [Errno 111] after"
    with (
        answering(answer) as target,
        answering(lambda _: (502, {"error": f"{why} 3 s"}, {})) as proxy,
    ):
        run("replay", file, proxy.url, "--report", reports[3])
        for report, against in zip(reports[:3], ("", down, target.url), strict=True):
            run("replay", file, target.url, "--against", against, "--report", report)

    def visit(page, expect):
        page.goto(reports[0].as_uri())
        marks = page.locator("details").first.locator("mark")
        expect(marks).to_have_text(["right", "wrong"])
        page.locator("details").first.scroll_into_view_if_needed()
        expect(marks.last).to_be_in_viewport()
        numbers = ", ".join(map(str, range(2, 53, 2)))
        expect(page.locator(".places")).to_have_text(f"{file}:{numbers}")
        expect(page.locator("#adapters td")).to_have_text(["26", "26", "wrong", "0", "26", "right"])

        page.goto(reports[1].as_uri())
        for fact in ("--against", down, "refused"):
            expect(page.locator("h2").last).to_contain_text(fact)

        page.goto(reports[3].as_uri())
        expect(page.locator("h2").last).to_contain_text(f"{why} N s")

        page.goto(reports[2].as_uri())
        expect(page.locator("figure b")).to_have_text(["Before", "Now"])
        fills = page.eval_on_selector_all("rect", "all => all.map(x => getComputedStyle(x).fill)")
        names = page.eval_on_selector_all("figure b", "b => b.map(x => getComputedStyle(x).color)")
        assert set(fills) == set(names) and len(set(names)) == 2
        counts = [int(title.split()[0]) for title in page.locator("rect title").all_text_contents()]
        assert sum(counts) == 2 * 52
        for plot in page.locator("svg").all():
            assert {"0", str(max(counts))} <= set(plot.locator("text").all_text_contents())

    chromium(visit)


def test_the_page_says_when_the_server_freezes_or_dies(server, on_the_page):
    """This ends the shared server, so it comes last."""

    def visit(page, expect):
        said, tables = page.locator("#batch-error"), page.locator("#tables")
        send(page, "Hello", '{"custom_data": {"hang_at": 2}}')
        expect(page.locator("#running .own")).to_be_visible()
        server.process.suspend()
        try:
            expect(said).to_contain_text("The server does not answer. These tables are from")
            expect(tables).not_to_have_css("opacity", "1")
        finally:
            server.process.resume()
        expect(said).to_be_hidden()
        expect(tables).to_have_css("opacity", "1")
        server.process.kill()
        expect(said).to_contain_text("The server does not answer")
        expect(page.locator("#error")).to_contain_text("The connection to the server failed")
        expect(page.locator(".facts")).to_contain_text("failed")

    on_the_page(visit)
