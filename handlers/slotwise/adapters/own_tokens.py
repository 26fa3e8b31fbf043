"""Reads what an adapter's tokenizer files change: its chat template, end tokens and vocabulary."""

import json
import re
from pathlib import Path
from typing import Any

from slotwise.adapters.files import BadAdapterError, NeedsMergeError, read_chat_template, read_json
from slotwise.common.errors import show
from slotwise.protocol.chat import OwnTemplate
from slotwise.protocol.engine import EngineInfo

_ADDED_TOKENS = re.compile(r'"added_tokens"\s*:\s*')
_MOST_HEAD_CHARACTERS = 4 << 20


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def special_tokens(folder: Path) -> dict[str, str]:
    saved = read_json(folder, "special_tokens_map.json") | read_json(
        folder, "tokenizer_config.json"
    )
    names = ("bos_token", "eos_token", "pad_token")
    return {name: text for name in names if isinstance(text := _content(saved.get(name)), str)}


def _read_added_tokens(folder: Path) -> list[tuple[str, int]]:
    added = list(read_json(folder, "added_tokens.json").items())
    listed = read_json(folder, "tokenizer_config.json").get("added_tokens_decoder") or {}
    added += [(_content(token), int(token_id)) for token_id, token in listed.items()]
    if (folder / "tokenizer.json").is_file():
        # They come before the vocabulary, which would hold the GIL for long if it were parsed.
        with (folder / "tokenizer.json").open(encoding="utf-8-sig") as file:
            head = file.read(_MOST_HEAD_CHARACTERS)
        if found := _ADDED_TOKENS.search(head):
            tokens, _ = json.JSONDecoder().raw_decode(head, found.end())
            added += [(token["content"], token["id"]) for token in tokens]
    return added


def added_tokens(folder: Path) -> list[tuple[str, int]]:
    try:
        return _read_added_tokens(folder)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadAdapterError(f"its tokenizer's added tokens cannot be read: {error}") from None


def check_vocabulary(folder: Path, tokenizer: Any) -> None:
    """Prompts are tokenised by the base model's tokenizer, so the two must agree."""
    padding = special_tokens(folder).get("pad_token")  # it is in no prompt and no reply
    for text, token_id in added_tokens(folder):
        if text != padding and tokenizer.convert_tokens_to_ids(text) != token_id:
            raise NeedsMergeError(
                f"its tokenizer has the token {show(text)} as id {token_id}, and the base model's "
                "does not"
            )


def own_template(folder: Path, info: EngineInfo, is_trusted: bool) -> OwnTemplate | None:
    """A trainer saves the base model's template beside every adapter, and that is not its own."""
    source, base = read_chat_template(folder), getattr(info.tokenizer, "chat_template", None)
    bases = [*base.values()] if isinstance(base, dict) else [base]
    known = {text.strip() for text in (*bases, info.chat_template) if isinstance(text, str)}
    if isinstance(source, list):
        if not all(str(each["template"]).strip() in known for each in source):
            raise BadAdapterError("it has several chat templates; save one as chat_template.jinja")
        source = None
    special = tuple(
        (name, text)
        for name, text in special_tokens(folder).items()
        if name != "pad_token" and text != getattr(info.tokenizer, name, None)
    )
    if source and source.strip() not in known:
        return OwnTemplate(source, is_trusted, special)
    return OwnTemplate("", True, special) if special else None


def own_end_tokens(folder: Path, info: EngineInfo) -> frozenset[int]:
    listed = read_json(folder, "generation_config.json").get("eos_token_id")
    ids = listed if isinstance(listed, list) else [listed]
    if text := special_tokens(folder).get("eos_token"):
        token_id = info.tokenizer.convert_tokens_to_ids(text)
        if token_id is None or info.tokenizer.convert_ids_to_tokens(token_id) != text:
            raise BadAdapterError(f"the base model's tokenizer lacks its end token {show(text)}")
        ids = [*ids, token_id]
    for token_id in ids:
        if token_id is not None and not (type(token_id) is int and 0 <= token_id < info.vocab_size):
            raise BadAdapterError(f"its eos_token_id {show(token_id)} is not a token of the model")
    return frozenset(token_id for token_id in ids if token_id is not None) - info.eos_ids
