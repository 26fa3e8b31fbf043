"""Reads the file of `deploy --extra`, which has more fields for each of SageMaker's calls."""

import json
from pathlib import Path

from slotwise.common.errors import LoadError
from slotwise.common.types import Json

# Each section, with the fields of it that deploy would overwrite or could not check.
_REFUSED = {
    "Model": ("ModelName", "PrimaryContainer", "Containers"),
    "Container": (),
    "EndpointConfig": ("EndpointConfigName", "ProductionVariants"),
    "Variant": ("ModelName", "InstancePools"),
    "Endpoint": ("EndpointName", "EndpointConfigName"),
    "Component": ("InferenceComponentName", "EndpointName", "Specifications"),
}


def read_extra(file: Path | None, has_component: bool) -> dict[str, Json]:
    try:
        extra = json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise LoadError(f"{file} is not JSON: {error}") from None
    if not isinstance(extra, dict) or not all(
        section in _REFUSED and isinstance(fields, dict) for section, fields in extra.items()
    ):
        raise LoadError(f"{file} must hold objects named {', '.join(_REFUSED)}")
    for section, fields in extra.items():
        for name in _REFUSED[section]:
            if name in fields:
                raise LoadError(f"{file}: deploy does not take {section}.{name}; remove it")
    if extra.get("Component") and not has_component:
        raise LoadError(f"{file}: Component needs --component")
    return extra
