"""The three changes to the list of adapters, as DJL and SageMaker phrase them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slotwise.adapters.registry import Registry
from slotwise.common.checks import boolean


async def change_adapter(
    registry: Registry,
    action: str,
    name: str,
    fields: Mapping[str, Any],
    *,
    answered: bool = False,
    roots: Sequence[Path] | None = None,
) -> str:
    """Register, update or unregister, and return the status line. Failures are RequestErrors."""
    flags = {f: boolean(f, fields[f]) for f in ("pin", "preload") if fields.get(f) is not None}
    if action == "register":
        await registry.register(name, fields["src"], answered=answered, roots=roots, **flags)
    elif action == "update":
        await registry.update(name, fields.get("src"), answered=answered, roots=roots, **flags)
    else:
        await registry.unregister(name)
    return f"Adapter {fields.get('alias') or name} {action.removesuffix('e')}ed"
