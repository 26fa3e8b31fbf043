"""Who may call, which adapters a caller can reach or learn of, and whose requests it can abort."""

import json

import pytest

from tests.support import customers, models
from tests.support.asgi import Call, call, get
from tests.support.client import ATTRIBUTES, lmi
from tests.support.customers import key
from tests.support.local import until

HANGS = {"custom_data": {"hang_at": 0}}
HI, CHAT = {"inputs": "hi"}, {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}
LINES = {"Content-Type": "application/jsonlines"}
# Each is a body, headers and a path that name the adapter NAME.
WAYS = [
    *(({**HI, field: "NAME"}, {}, "/invocations") for field in ("adapter", "adapter_id", "model")),
    *((HI, {}, f"/invocations?{field}=NAME") for field in ("adapter", "adapters", "lora_request")),
    *((HI, {field: "NAME"}, "/invocations") for field in ("adapter", "adapter_id")),
    (HI, {"X-Amzn-SageMaker-Adapter-Identifier": "NAME"}, "/predictions/m"),
    (HI, {ATTRIBUTES: "X-Amzn-SageMaker-Adapter-Identifier=NAME"}, "/invocations"),
    (HI, {"X-Amzn-SageMaker-Inference-Component": "NAME"}, "/endpoints/e/invocations"),
    ({**HI, "parameters": {"adapter_id": "NAME"}}, {}, "/generate"),
    ({**HI, "parameters": '{"model": "NAME"}'}, {}, "/invocations"),
    ({**HI, "lora_request": {"lora_name": "NAME"}}, {}, "/invocations"),
    ({"inputs": ["hi", "hi"], "adapters": ["a", "NAME"]}, {}, "/invocations"),
    ({"prompt": "hi", "model": "NAME"}, {}, "/v1/completions"),
    ({"input": "hi", "model": "NAME"}, {}, "/v1/responses"),
    ({**CHAT, "model": "NAME"}, {}, "/v1/chat/completions"),
    ({**CHAT, "model": "NAME"}, {}, "/v1/messages"),
]
# These get no text from the adapter, even for a caller that may use it.
OTHER_WAYS = [
    ({**HI, "adapter": "a", "model": "NAME"}, {}, "/invocations"),
    ({**HI, "adapter": "NAME", "top_p": 5}, {}, "/invocations"),
    ({**HI, "then": {"adapter": "NAME"}}, {}, "/invocations"),
    ({**HI, "then": {"model": "NAME"}}, {"adapter": "a"}, "/invocations"),
    ({**HI, "model": "NAME"}, {"X-Amzn-SageMaker-Adapter-Identifier": "a"}, "/invocations"),
    ({**HI, "adapter": "NAME"}, LINES, "/invocations"),
    ({"prompt": "hi", "model": "NAME"}, {}, "/tokenize"),
    ({"tokens": [1], "model": "NAME"}, {}, "/detokenize"),
    ({"input": "hi", "model": "NAME"}, {}, "/v1/embeddings"),
    ({**CHAT, "model": "NAME"}, {}, "/v1/messages/count_tokens"),
]


async def ask_for(service, name, way, customer):
    body, headers, path = json.loads(json.dumps(way).replace("NAME", name))
    return await call(service, body, key(customer, **headers, **{"X-Request-Id": "r"}), path)


def seen(answer, name):
    """Return all that a caller sees of an answer, apart from the name that it sent itself."""
    shown = [answer.status, answer.headers.get(ATTRIBUTES)]
    if answer.status != 200 or b"error" in answer.body:
        shown.append(answer.body.decode().replace(name, "NAME"))
    return shown


@pytest.mark.parametrize("model_py", [customers.MODEL_PY, customers.WITH_REWRITE])
@pytest.mark.parametrize("place", ["registered", "in the store"])
async def test_an_adapter_outside_the_list_is_like_one_that_does_not_exist(
    local, tiny, tmp_path, hooks, model_py, place
):
    options = {"adapters": {"a": tiny.a, "secret": tiny.b}}
    if place == "in the store":
        models.altered(tiny.b, tmp_path / "store" / "secret")
        options = {"adapters": {"a": tiny.a}, "adapter_store": tmp_path / "store"}
    async with local(model_py=model_py, adapter_store_refresh=0.05, **options) as service:
        for way in WAYS:
            assert b"22:hi" in (await ask_for(service, "secret", way, "cyan")).body, way
        service.engine.sequences.clear()
        for customer in ("acme", "nameless"):
            for way in WAYS + OTHER_WAYS:
                secret = await ask_for(service, "secret", way, customer)
                absent = await ask_for(service, "absent", way, customer)
                assert seen(secret, "secret") == seen(absent, "absent"), way
                assert b"secret" not in absent.body
    assert {one.adapter.name for one in service.engine.sequences if one.adapter} <= {"a"}


async def test_no_route_lists_an_adapter_outside_the_list(local, tiny, hooks):
    adapters = {"a": tiny.a, "secret": tiny.b}
    async with local(model_py=customers.MODEL_PY, adapters=adapters) as service:
        await call(service, lmi("hi", adapter_id="secret"), key("cyan"))
        for path in ("/v1/models", "/metrics", "/batch", "/adapters", "/models/m/adapters"):
            assert b"secret" in (await get(service, path, key("operator"))).body
            assert (await get(service, path)).status == 401
            for customer in ("acme", "nameless"):
                for ending in ("", "/", "\n", "/\n"):
                    assert b"secret" not in (await get(service, path + ending, key(customer))).body
        listed = (await get(service, "/v1/models", key("acme"))).json["data"]
        assert [card["id"] for card in listed] == ["a"]
        for path, status in (("/v1/models/secret", 404), ("/adapters/secret", 403)):
            assert (await get(service, path, key("acme"))).status == status
        assert (await call(service, b"", key("cyan"), "/adapters/a", "DELETE")).status == 403


async def test_the_base_model_is_on_the_list_or_refused(local, tiny, hooks):
    async with local(model_py=customers.MODEL_PY, adapters={"a": tiny.a}) as service:
        for fields in ({}, {"model": "dummy"}, {"adapters": [None]}, {"adapter": ""}):
            assert (await service.ask({**lmi("hi"), **fields}, key("acme"))).status == 403
            assert (await service.ask({**lmi("hi"), **fields}, key("blue"))).text == "hi"


async def test_an_adapters_own_hook_cannot_lead_outside_the_list(local, tiny, tmp_path, hooks):
    leads = models.altered(tiny.a, tmp_path / "leads")
    (leads / "model.py").write_text(customers.WITH_REWRITE.replace("bill, identify, ", ""))
    body = {**lmi("hi"), "then": {"adapter": "b"}}
    async with local(model_py=customers.MODEL_PY, adapters={"a": leads, "b": tiny.b}) as service:
        assert (await service.ask(body, key("cyan", adapter="a"))).text == "22:hi"
        assert (await service.ask(body, key("acme", adapter="a"))).status == 404


async def test_the_caller_is_refused_before_its_body_is_read(local, hooks):
    async with local(model_py=customers.MODEL_PY, max_request_bytes=100) as service:
        for body in (b"{", b" " * 101, {"abort": "x"}, {"requestType": "NEW_SESSION"}):
            answer = await call(service, body, key("wrong"))
            assert (answer.status, answer.error) == (401, "unknown key")


async def test_no_header_overrides_the_tenant_that_the_hook_names(local, hooks):
    async with local(model_py=customers.MODEL_PY, tenant_header="team") as service:
        await service.ask(lmi("hi"), key("blue", team="cyan"))
        await service.ask(lmi("hi"), key("nameless", team="red"))
    assert [usage.tenant for usage in hooks.ledger] == ["blue", "red"]


@pytest.mark.parametrize(
    "line",
    [
        "return None",
        "return slotwise.Caller('t', 'ab')",
        "return slotwise.Caller('')",
        "raise KeyError('private')",
        "raise SystemExit",
        "raise asyncio.CancelledError",
        "raise GeneratorExit",
    ],
)
async def test_a_broken_on_caller_lets_nobody_in(local, line):
    hook = f"import asyncio, slotwise\n@slotwise.on_caller\ndef identify(headers): {line}"
    async with local(model_py=hook) as service:
        answer = await service.ask(lmi("hi"))
    assert answer.status == 500 and "private" not in answer.error and not service.engine.sequences


@pytest.mark.parametrize("path", ["/metrics", "/batch", "/adapters"])
async def test_the_operators_routes_take_the_admin_key_and_not_the_callers(local, path):
    user, admin = ({"Authorization": f"Bearer {name}"} for name in ("user", "admin"))
    async with local(api_key="user", admin_key="admin") as service:
        assert (await get(service, path, admin)).status == 200
        assert (await get(service, path, user)).status == 401
        assert (await get(service, f"{path}\n", user)).status == 401
        for spelling in (f"{path}/", f"/{path}", path.upper()):
            assert (await get(service, spelling, user)).status in (401, 404), spelling


@pytest.mark.parametrize(
    ("owner", "other"), [("blue", "cyan"), ("blue", "operator"), ("operator", "nameless")]
)
async def test_an_abort_reaches_only_the_callers_own(local, tiny, hooks, owner, other):
    options = {"adapters": {"b": tiny.b}, "enable_abort": "true"}
    async with local(model_py=customers.MODEL_PY, **options) as service:
        running = Call(service, lmi("x", adapter_id="b", request_id="r", **HANGS), key(owner))
        await until(lambda: service.engine.running)
        assert (await service.ask({"abort": "r"}, key(other))).json["aborted"] == 0
        assert (await service.ask({"abort": "r"}, key(owner))).json["aborted"] == 1
        assert (await running.answer()).status == 499
