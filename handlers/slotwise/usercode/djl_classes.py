"""djl_python's classes, for users' formatters. Imported late, since only DJL provides them."""

import importlib.util
from collections.abc import Mapping
from typing import Any


def available() -> bool:
    return importlib.util.find_spec("djl_python") is not None


def request_io() -> Any:
    from djl_python import request_io

    return request_io


def new_input(properties: Mapping[str, str], data: bytes | bytearray | None) -> Any:
    from djl_python.inputs import Input

    made = Input()
    made.properties.update(properties)
    if data is not None:
        made.content.add("data", bytearray(data))
    return made
