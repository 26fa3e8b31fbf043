"""Recognises the corrections of docs/reference/migration.md, by their evidence in two replies."""

import re
from typing import Any

from slotwise.common.types import Json
from slotwise.replay.content import STREAMED_TEXT, Tokens, only_answer
from slotwise.replay.differences import Difference
from slotwise.sending.replies import Reply

DJL_MAX_TOKENS = 30  # with which DJL's rolling handler overwrites `max_tokens`
STREAM_FALSE = '"stream": "false" gets a whole reply'
EVERY_ANSWER = "a list of prompts gets every answer"
MAX_TOKENS = "max_tokens is honoured"
_TOP_TOKENS = "top_n_tokens gives top tokens, and does not set n"
_STOP = "a stop string ends the text and is left out"
_DECODING = "the same tokens are decoded with whole characters and no special ones"
_FINISH = "the finish reason is the true one, in its schema's word"
_TEXT_KEYS = ("generated_text", STREAMED_TEXT, "text", "content")
_SPECIAL_TOKEN = re.compile(r"<\S+>|\[\S+\]")


def of_shape(fields: Json, old: Reply, new: Reply) -> str | None:
    """Name the correction that gives the reply another shape altogether."""
    is_whole = new.framing == "one JSON value"
    if fields.get("stream") == "false" and is_whole and old.framing != new.framing:
        return STREAM_FALSE
    prompts = fields.get("inputs")
    if isinstance(prompts, list) and is_whole and old.framing == new.framing:
        was, now = old.records[0], new.records[0]
        is_one_answer = isinstance(was, dict) and "generated_text" in was
        if is_one_answer and isinstance(now, list) and len(now) == len(prompts):
            return EVERY_ANSWER
    return None


def drops(fields: Json, path: str) -> bool:
    """Say whether a correction removes the value at this path."""
    return "best_of_sequences" in path and "top_n_tokens" in fields


def _stops(fields: Json) -> list[str]:
    given = fields.get("stop_sequences") or fields.get("stop")
    stops = given if isinstance(given, list) else [given]
    return [stop for stop in stops if stop and isinstance(stop, str)]


def _is_garbled(was: str, now: str) -> bool:
    """Say whether `was` is `now`, with some characters outside ASCII replaced by U+FFFD."""
    places = {0}  # in `now`, to which the text so far may correspond
    for char in was:
        if char == "\ufffd":
            places |= {at + 1 for at in places if not now[at : at + 1].isascii()}
        else:
            places = {at + 1 for at in places if now[at : at + 1] == char}
    return len(now) in places


def _decoded_together(was: str, old: Tokens, new: Tokens) -> str:
    """Undo what decoding each token alone does: special tokens show, and leading spaces go."""
    joined = "".join(token.text for token in old)
    ids = [token.id for token in old]
    if None in ids or ids != [token.id for token in new] or not was.endswith(joined):
        return was
    pieces = []
    for before, after in zip(old, new, strict=True):
        is_skipped = not after.text and _SPECIAL_TOKEN.fullmatch(before.text)
        pieces.append(after.text if is_skipped or after.text == f" {before.text}" else before.text)
    return was.removesuffix(joined) + "".join(pieces)


def _of_text(fields: Json, difference: Difference, old: Any, new: Any) -> str | None:
    was, now = difference.was, difference.now
    if any(was.startswith(now + stop) for stop in _stops(fields)):
        return _STOP
    before, after = only_answer(old), only_answer(new)
    if before and after:
        was = _decoded_together(was, before[1], after[1])
    return _DECODING if _is_garbled(was, now) else None


def _is_true_finish(fields: Json, was: Any, now: Any, is_cut_at_stop: bool) -> bool:
    stops = _stops(fields)
    if was is None or (was, now) in (("eos_token", "stop"), ("stop", "eos_token")):
        return True
    if stops and now in ("stop", "stop_sequence"):
        return is_cut_at_stop or was in ("eos_token", "stop", *stops)
    return False


def explain(
    fields: Json, found: list[Difference], old: Any, new: Any
) -> tuple[str | None, list[Difference]]:
    """Return the first correction among the differences, and those that none explains."""
    causes: dict[int, str] = {}
    for position, one in enumerate(found):
        if drops(fields, one.place) and one.now is None:
            causes[position] = _TOP_TOKENS
        elif one.is_text and one.key in _TEXT_KEYS and (cause := _of_text(fields, one, old, new)):
            causes[position] = cause
    is_cut_at_stop = _STOP in causes.values()
    for position, one in enumerate(found):
        if one.key == "finish_reason" and _is_true_finish(fields, one.was, one.now, is_cut_at_stop):
            causes[position] = _FINISH
    left = [one for position, one in enumerate(found) if position not in causes]
    return next(iter(causes.values()), None), left
