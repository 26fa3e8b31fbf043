"""Turns a folder's model.py into the UserCode that the service calls."""

from collections.abc import Callable
from pathlib import Path

from slotwise.common.errors import LoadError
from slotwise.common.logs import log
from slotwise.dialects.registry import DialectRegistry
from slotwise.protocol.dialect import UserCode
from slotwise.protocol.engine import Engine
from slotwise.settings.model import Settings
from slotwise.usercode import djl_classes, rolling, wrappers
from slotwise.usercode.discovery import (
    Function,
    check_roles,
    discover_for_adapter,
    first_annotation,
)
from slotwise.usercode.guard import guarded
from slotwise.usercode.own_handle import OwnHandle

_ROLLING_TYPES = ("Input", "TextGenerationOutput", "RequestOutput")


class CodeLoader:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        dialects: DialectRegistry,
        adapter_names: Callable[[], list[str]],
    ) -> None:
        self._settings, self._engine, self._dialects = settings, engine, dialects
        self._adapter_names = adapter_names

    def __call__(self, folder: Path) -> UserCode | None:
        found = discover_for_adapter(folder)
        check_roles(found, self._settings)
        return self.build(found)

    async def announce_load(self, found: dict[str, Function]) -> None:
        if "handle" in found:
            await OwnHandle(found["handle"]).announce_load(self._settings)

    def _is_rolling_form(self, function: Function) -> bool:
        """An annotation settles the form; without one, LMI's mode does."""
        annotation = first_annotation(function)
        is_rolling = annotation in _ROLLING_TYPES or (
            self._settings.mode != "async" and annotation.lower() != "dict"
        )
        if is_rolling and not djl_classes.available():
            raise LoadError(
                "model.py's formatters are in their rolling form, which needs djl_python; "
                "use @slotwise.on_request and @slotwise.on_reply, which work on every host"
            )
        return is_rolling

    def build(self, found: dict[str, Function]) -> UserCode | None:
        if not found:
            return None
        settings, info, dialects = self._settings, self._engine.info, self._dialects
        # LMI drops unknown fields, and formatters have come to carry their own in them.
        code = UserCode(lenient="input_formatter" in found or "output_formatter" in found)
        if function := found.get("handle"):
            if not djl_classes.available():
                raise LoadError("model.py's handle needs djl_python, which only DJL provides")
            code.handle = OwnHandle(function)
        if function := found.get("on_caller"):
            code.identify = wrappers.identifier(function)
        code.on_finish = found.get("on_finish")
        if function := found.get("on_request"):
            code.rewrite = wrappers.rewriter(function)
        if function := found.get("input_formatter"):
            code.reads_raw = self._is_rolling_form(function)
            code.rewrite = (
                rolling.rewriter(function, settings, info, self._adapter_names)
                if code.reads_raw
                else wrappers.rewriter(function, tokenizer=info.tokenizer)
            )
        if function := found.get("on_reply"):
            code.parse = wrappers.with_reply_hook(dialects, function)
        if function := found.get("output_formatter"):
            if settings.mode == "dynamic":
                log.warning("model.py's output formatter has no effect in dynamic mode, as in LMI")
            elif self._is_rolling_form(function):
                if settings.pools:
                    raise LoadError(
                        "model.py's rolling output formatter needs a model that generates"
                    )
                code.parse = rolling.with_formatter(dialects, function, settings, info)
            else:
                code.parse = wrappers.with_async_formatter(dialects, function, self._engine)
        if function := found.get("logits_processor"):
            code.logits_hook = guarded(function, 500)
        return code
