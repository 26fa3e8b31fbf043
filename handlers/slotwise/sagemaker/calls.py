"""Checks and makes SageMaker's calls. A call is a boto3 method's name with its arguments."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from slotwise.common.errors import LoadError
from slotwise.common.types import Json

Call = tuple[str, Json]
POLL_SECONDS = 15
_STALE_READS = 4  # SageMaker may not show a change for a moment
_ALL_VARIABLES_BYTES = 32 << 10
BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")
# An SDK's list of instance types is soon out of date, so only their form is checked.
_INSTANCE_TYPE = re.compile(r"ml\.[a-z\d-]+\.[a-z\d]+")


def _matches(pattern: str | None, value: Any) -> bool:
    if pattern is None or "\\p" in pattern:  # Python has no \p{...} classes
        return True
    return not isinstance(value, str) or re.fullmatch(pattern, value) is not None


def _problems(where: str, value: Any, shape: Any) -> Iterator[str]:
    """botocore checks types and minimums. This adds maximums, patterns and enums."""
    rules, is_sized = shape.metadata, isinstance(value, str | list | dict)
    size = len(value) if is_sized else value
    if "max" in rules and size > rules["max"]:
        yield f"{where} {'has the size' if is_sized else 'is'} {size}; the most is {rules['max']}"
    elif shape.name.endswith("InstanceType"):
        if not _INSTANCE_TYPE.fullmatch(value):
            yield f"{where} must have the form ml.g6.xlarge"
    elif "enum" in rules and value not in rules["enum"]:
        yield f"{where} must be one of {', '.join(rules['enum'])}"
    elif not _matches(rules.get("pattern"), value):
        yield f"{where} must match {rules['pattern']}"
    if shape.type_name == "structure":
        for name, item in value.items():
            yield from _problems(f"{where}.{name}", item, shape.members[name])
    elif shape.type_name == "list":
        for item in value:
            yield from _problems(where, item, shape.member)
    elif shape.type_name == "map":
        for name, item in value.items():
            yield from _problems(f"the name {name[:80]} in {where}", name, shape.key)
            yield from _problems(f"{where}.{name[:80]}", item, shape.value)
        total = sum(len(f"{name}{item}".encode()) for name, item in value.items())
        if shape.name == "EnvironmentMap" and total > _ALL_VARIABLES_BYTES:
            yield f"{where} has {total} bytes; the most is {_ALL_VARIABLES_BYTES}"


def validate(client: Any, calls: list[Call]) -> None:
    """Find what SageMaker would refuse, before anything is uploaded or created."""
    from botocore.validate import validate_parameters

    problems: list[str] = []
    for method, arguments in calls:
        name = client.meta.method_to_api_mapping[method]
        shape = client.meta.service_model.operation_model(name).input_shape
        validate_parameters(arguments, shape)
        problems += _problems(name, arguments, shape)
    if problems:
        raise LoadError("\n".join(problems))


def is_not_found(error: Exception) -> bool:
    return "could not find" in str(error).lower()


def describe(client: Any, method: str, **arguments: str) -> Json | None:
    try:
        return dict(getattr(client, method)(**arguments))
    except client.exceptions.ClientError as error:
        if is_not_found(error):
            return None
        raise


def make(client: Any, call: Call) -> None:
    """Try again if SageMaker does not yet see what the previous call created."""
    method, arguments = call
    for tries_left in reversed(range(_STALE_READS)):
        try:
            getattr(client, method)(**arguments)
            return
        except client.exceptions.ClientError as error:
            if not (tries_left and is_not_found(error)):
                raise
        time.sleep(POLL_SECONDS / 5)


def reason(described: Json, status: str) -> str:
    """Say why a resource is not in service with the change that was asked for."""
    state = "it is in service without the change" if described[status] == "InService" else None
    return str(described.get("FailureReason") or state or described[status])


def settle(
    look: Callable[[], Json | None], status: str, is_new: Callable[[Json], bool], seconds: float
) -> Json | None:
    """Wait until a resource is no longer busy, and return its last description."""
    deadline, stale_reads = time.monotonic() + seconds, _STALE_READS
    while described := look():
        if described[status] in BUSY:
            stale_reads = 0
        elif stale_reads and not is_new(described) and not described.get("FailureReason"):
            stale_reads -= 1
        else:
            break
        if time.monotonic() > deadline:
            raise LoadError(f"time is up, and it is still {described[status]}")
        time.sleep(POLL_SECONDS)
    return described
