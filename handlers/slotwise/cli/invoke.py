"""`slotwise invoke`."""

import json
import re
import sys
from typing import Annotated, Any

import typer

from slotwise.cli.options import ApiKey, Target
from slotwise.common.errors import LoadError
from slotwise.common.types import Json
from slotwise.sagemaker.client import Request, connect, is_url
from slotwise.sagemaker.records import records, text_of

_WORDS = {"true": True, "false": False, "null": None}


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


def invoke(
    target: Target,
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
    api_key: ApiKey = None,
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
    if component and not is_url(target):
        target = f"{target}/{component}"
    printed = False
    with connect(target, region, api_key) as client:
        try:
            for record in records(
                client.send(Request(body, streams=stream, inference_id=request_id))
            ):
                print(text_of(record), end="", flush=True)
                printed = True
        finally:
            if printed:
                print()
