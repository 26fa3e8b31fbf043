"""Takes out of a reply what it may have gained, so that the rest can be compared as bytes."""

import itertools
import json
import re
from typing import NamedTuple

ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"
MESSAGES = ('"error"', '"message"')
GAP = re.compile(r"[\s,:]*")
DECODER = json.JSONDecoder()


class Member(NamedTuple):
    lead: str  # the comma and the blanks in front
    key: str  # as it was written, and empty in an array
    colon: str
    value: object  # a Container, or the text of any other value


class Container(NamedTuple):
    opening: str
    members: list
    closing: str


def parse(text, at):
    """Read valid JSON without losing a character. Return it and the position of its end."""
    if text[at] not in "{[":
        end = DECODER.raw_decode(text, at)[1]
        return text[at:end], end
    opening, members, at = text[at], [], at + 1
    while True:
        lead, key, colon = GAP.match(text, at)[0], "", ""
        at += len(lead)
        if text[at] in "}]":
            return Container(opening, members, lead + text[at]), at + 1
        if opening == "{":
            key, at = parse(text, at)
            colon = GAP.match(text, at)[0]
        value, at = parse(text, at + len(colon))
        members.append(Member(lead, key, colon, value))


def split(body):
    """Return a body's objects and arrays, and the framing around them as single characters."""
    parts, at = [], 0
    while at < len(body):
        part, end = body[at], at + 1
        if part in "{[" and is_json(body, at):
            part, end = parse(body, at)
        parts.append(part)
        at = end
    return parts


def is_json(text, at):
    try:
        DECODER.raw_decode(text, at)
    except ValueError:
        return False
    return True


def render(node):
    if isinstance(node, str):
        return node
    members = (one.lead + one.key + one.colon + render(one.value) for one in node.members)
    return node.opening + "".join(members) + node.closing


def trim(new, old, key=""):
    if key in MESSAGES and all(isinstance(one, str) and one[0] == '"' for one in (new, old)):
        was, now = json.loads(old), json.loads(new)
        return old if was != now and was in now else new
    if not (isinstance(new, Container) and isinstance(old, Container)):
        return new
    if new.opening != old.opening:
        return new
    if new.opening == "[":
        pairs = itertools.zip_longest(new.members, [one.value for one in old.members])
        members = [one._replace(value=trim(one.value, was)) for one, was in pairs if one]
        return new._replace(members=members)
    known = {one.key: one.value for one in old.members}
    members = [
        one._replace(value=trim(one.value, known[one.key], one.key))
        for one in new.members
        if one.key in known
    ]
    if members:
        members[0] = members[0]._replace(lead=new.members[0].lead)
    return new._replace(members=members)


def trim_body(new, old):
    pairs = itertools.zip_longest(split(new), split(old))
    return "".join(render(trim(part, was)) for part, was in pairs if part)


def trim_headers(new, old):
    kept = {name: value for name, value in new.items() if name in old}
    if ATTRIBUTES in kept:
        # To name an adapter where the base model answered would be a change, and not a gain.
        known = {"adapter", *(item.partition("=")[0] for item in old[ATTRIBUTES].split(";"))}
        items = kept[ATTRIBUTES].split(";")
        kept[ATTRIBUTES] = ";".join(item for item in items if item.partition("=")[0] in known)
    return kept


def without_gains(reply, recorded):
    """Return `reply` less its new keys and headers, and the words added around its error."""
    if "body" not in recorded:
        return reply
    return {
        "status": reply["status"],
        "headers": trim_headers(reply["headers"], recorded["headers"]),
        "body": trim_body(reply["body"], recorded["body"]),
    }
