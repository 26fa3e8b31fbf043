"""`slotwise invoke`."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.sagemaker import aws
from slotwise.sagemaker.records import error_of, records, text_of

_WORDS = {"true": True, "false": False, "null": None}
_READ_SECONDS = 600


def _typed(name: str, text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[-+]?(0|[1-9]\d*)", text):
        return int(text)
    if re.fullmatch(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", text):
        return float(text)
    if text[0] not in '[{"':
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        raise LoadError(f"--extra-inputs {name} is not valid JSON: {error}") from None


def read_extras(pairs: list[str]) -> Json:
    extras: Json = {}
    for pair in pairs:
        name, _, text = pair.partition(":")
        if not re.fullmatch(r"\w+", name) or not text:
            raise LoadError(f"--extra-inputs takes name:value, got {pair!r}")
        if name in extras:
            raise LoadError(f"--extra-inputs has {name} twice")
        extras[name] = _typed(name, text)
    return extras


def _refusal(status: object, body: bytes) -> LoadError:
    try:
        reason = error_of(json.loads(body))
    except ValueError:
        reason = None
    return LoadError(f"the server answered {status}: {reason or body.decode(errors='replace')}")


def _from_url(url: str, body: bytes, api_key: str | None) -> Iterator[bytes]:
    import httpx

    url = url if urlsplit(url).path.strip("/") else url.rstrip("/") + "/invocations"
    headers = {"Content-Type": "application/json"}
    headers.update({"Authorization": f"Bearer {api_key}"} if api_key else {})
    try:
        with httpx.stream(
            "POST", url, content=body, headers=headers, timeout=_READ_SECONDS
        ) as reply:
            if reply.status_code != 200:
                raise _refusal(reply.status_code, reply.read())
            yield from reply.iter_bytes()
    except httpx.HTTPError as error:
        raise LoadError(f"the request to {url} failed: {error}") from None


def _from_endpoint(call: Json, region: str | None, stream: bool) -> Iterator[bytes]:
    with aws.session(region) as session:
        from botocore.config import Config

        config = Config(read_timeout=_READ_SECONDS, retries={"total_max_attempts": 1})
        client = session.client("sagemaker-runtime", config=config)
        try:
            if not stream:
                yield client.invoke_endpoint(**call)["Body"].read()
                return
            for event in client.invoke_endpoint_with_response_stream(**call)["Body"]:
                yield event.get("PayloadPart", {}).get("Bytes", b"")
        except client.exceptions.ModelError as error:
            original = error.response.get("OriginalMessage") or str(error)
            raise _refusal(error.response.get("OriginalStatusCode"), original.encode()) from None


def invoke(
    target: Annotated[str, typer.Argument(help="A URL, or the name of a SageMaker endpoint.")],
    prompt: Annotated[str, typer.Argument(help="The prompt; - reads it from standard input.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send it as a user's chat message.")] = False,
    stream: Annotated[bool, typer.Option(help="Print tokens as they come.")] = True,
    adapter: Annotated[str | None, typer.Option(help="The adapter's name.")] = None,
    request_id: Annotated[str | None, typer.Option(help="The id for logs and the reply.")] = None,
    extra_inputs: Annotated[
        list[str] | None, typer.Option(help="name:value for any request field; repeatable.")
    ] = None,
    component: Annotated[str | None, typer.Option(help="A SageMaker inference component.")] = None,
    region: str | None = None,
    api_key: Annotated[str | None, typer.Option(envvar="SLOTWISE_API_KEY")] = None,
) -> None:
    """Send one prompt and print the answer."""
    prompt = sys.stdin.read() if prompt == "-" else prompt
    fields: Json = (
        {"messages": [{"role": "user", "content": prompt}]} if chat else {"inputs": prompt}
    )
    # In the body, because SageMaker does not pass a caller's own headers on.
    optional = {"adapters": adapter, "request_id": request_id}
    fields.update({name: value for name, value in optional.items() if value is not None})
    extras = read_extras(extra_inputs or [])
    if repeated := sorted(extras.keys() & fields.keys()):
        raise LoadError(f"--extra-inputs repeats {repeated[0]}")
    body = json.dumps({**fields, "stream": stream, **extras}).encode()
    if re.match(r"https?://", target):
        parts = _from_url(target, body, api_key)
    elif not re.fullmatch(r"[a-zA-Z0-9-]+", target):
        raise LoadError(f"{target} is neither an endpoint's name nor a URL that starts with http")
    else:
        call = {"EndpointName": target, "Body": body, "ContentType": "application/json"}
        optional = {"InferenceId": request_id, "InferenceComponentName": component}
        parts = _from_endpoint({**call, **{k: v for k, v in optional.items() if v}}, region, stream)
    printed = False
    try:
        for record in records(parts):
            print(text_of(record), end="", flush=True)
            printed = True
    finally:
        if printed:
            print()
