"""Imports a model.py and sorts its functions, refusing the forms that cannot be honoured."""

import contextlib
import inspect
import sys
import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from slotwise.common.errors import LoadError, describe
from slotwise.settings.model import Settings
from slotwise.usercode.marks import MARK

Function = Callable[..., Any]

_IMPORTING = threading.Lock()
_USE_HOOKS = "move it into @slotwise.on_request and @slotwise.on_reply functions"
_SCRIPT_FUNCTIONS = ("model_fn", "input_fn", "predict_fn", "output_fn")
_ARGUMENTS = {
    "on_caller": "(headers)",
    "on_finish": "(usage)",
    "on_request": "(body)",
    "on_reply": "(record)",
    "logits_processor": "(generated_ids, logits)",
    "input_formatter": "(request, **kwargs)",
    "output_formatter": "(output)",
    "handle": "(inputs)",
}


def _import(file: Path) -> ModuleType:
    name = f"slotwise_model_{uuid.uuid4().hex}"
    module = ModuleType(name)
    module.__file__ = str(file)
    sys.modules[name] = module  # dataclasses look their module up while it is being run
    try:
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        if isinstance(error, ImportError) and error.name == "djl_python":
            raise LoadError(
                f"model.py imports djl_python, which only DJL provides; {_USE_HOOKS}, "
                "or put djl_python on PYTHONPATH"
            ) from None
        raise LoadError(f"model.py cannot be imported: {describe(error)}") from error
    finally:
        del sys.modules[name]
    return module


@contextlib.contextmanager
def _own_modules(folder: Path) -> Iterator[None]:
    """Let an adapter's model.py import the files beside it, and never another adapter's."""
    names = [file.stem for file in folder.glob("*.py")]
    with _IMPORTING:
        path, others = list(sys.path), {n: sys.modules.pop(n) for n in names if n in sys.modules}
        sys.path.insert(0, str(folder))
        try:
            yield
        finally:
            sys.path[:] = path
            for name in names:
                sys.modules.pop(name, None)
            sys.modules.update(others)


def discover_for_adapter(folder: Path) -> dict[str, Function]:
    with _own_modules(folder):
        found = discover(folder)
    check_adapter_roles(found)
    return found


def check_adapter_roles(roles: Collection[str]) -> None:
    if "handle" in roles:
        raise LoadError(f"an adapter's model.py cannot define handle; {_USE_HOOKS}")
    for role in ("on_caller", "on_finish"):
        if role in roles:
            raise LoadError(f"an adapter's model.py cannot define {role}; move it to the model's")


def _role(name: str, function: Function, named_formatter: str | None) -> str | None:
    if isinstance(mark := getattr(function, MARK, None), str):
        return mark
    for role in ("input_formatter", "output_formatter"):
        if getattr(function, f"is_{role}", None) is True:
            return role
    if name == named_formatter:
        return "output_formatter"
    marked = any(getattr(function, f"is_{r}_handler", None) is True for r in ("init", "prediction"))
    if name == "handle" and getattr(function, "__module__", None) != "slotwise.handler":
        if inspect.iscoroutinefunction(function):
            return "handle"
        raise LoadError(f"model.py defines handle, which must be async; or {_USE_HOOKS}")
    if marked or name in _SCRIPT_FUNCTIONS:
        raise LoadError(f"model.py defines {name}, which Slotwise would never call; {_USE_HOOKS}")
    return None


def _check_form(role: str, name: str, function: Function) -> None:
    if role != "handle" and inspect.iscoroutinefunction(function):
        raise LoadError(f"model.py's {name} is async; make it a plain function")
    arguments = [None] * (2 if role == "logits_processor" else 1)
    signature = inspect.signature(function)
    try:
        (signature.bind_partial if role == "input_formatter" else signature.bind)(*arguments)
    except TypeError:
        raise LoadError(
            f"model.py's {name}{signature} is not a form that Slotwise can call; "
            f"an {role} function takes {_ARGUMENTS[role]}"
        ) from None


def discover(folder: Path, named_formatter: str | None = None) -> dict[str, Function]:
    """Return the functions of `folder`/model.py by their role."""
    file = folder / "model.py"
    return by_role(vars(_import(file)) if file.is_file() else {}, named_formatter)


def by_role(names: dict[str, Any], named_formatter: str | None) -> dict[str, Function]:
    found: dict[str, Function] = {}
    for name, function in names.items():
        if callable(function) and (role := _role(name, function, named_formatter)):
            if found.setdefault(role, function) is not function:
                raise LoadError(f"model.py has two {role} functions; keep one")
            _check_form(role, name, function)
    for hook, formatter in (("on_request", "input_formatter"), ("on_reply", "output_formatter")):
        if hook in found and formatter in found:
            raise LoadError(f"model.py has both an {hook} hook and an {formatter}; keep one")
    if named_formatter and "output_formatter" not in found:
        raise LoadError(
            f"option.output_formatter={named_formatter} is neither json, jsonlines, sse "
            "nor a function in model.py"
        )
    return found


def first_annotation(function: Function) -> str:
    """Return the bare name of the first argument's annotation, or an empty string."""
    annotation = next(iter(inspect.signature(function).parameters.values())).annotation
    if annotation is inspect.Parameter.empty:
        return ""
    return str(getattr(annotation, "__name__", annotation)).rpartition(".")[2]


def check_roles(roles: Collection[str], settings: Settings) -> None:
    """Refuse a function that these settings would never call."""
    if "handle" in roles:
        if settings.mode != "async":
            raise LoadError("model.py defines handle, which is called only in async mode")
        if settings.properties.get("entryPoint", "").endswith(".py"):
            raise LoadError(
                "model.py defines handle and is also the entry point; "
                "set option.entryPoint=slotwise.handler, and return None to pass a request on"
            )
    if "logits_processor" in roles and settings.pools:
        raise LoadError("model.py's logits_processor needs a model that generates text")
    if "logits_processor" in roles and settings.engine != "torch":
        raise LoadError(
            f"model.py's logits_processor needs the torch engine, not {settings.engine}; "
            "on vLLM, name a class in option.logits_processors"
        )
