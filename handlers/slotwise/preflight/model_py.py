"""Finds what the load would refuse in a model.py, without running it.

Each function is replaced by an empty one with the same name, arguments and mark. The load's own
rules then judge those. A function under any other decorator is left out, since its form is unknown.
"""

import ast
import sys
from pathlib import Path
from typing import Any

from slotwise.common.errors import LoadError
from slotwise.settings.model import OUTPUT_FORMATS, Settings
from slotwise.usercode.discovery import by_role, check_adapter_roles, check_roles
from slotwise.usercode.marks import MARK

_HOOKS = ("on_request", "on_reply", "logits_processor")
_DJL_MARKS = ("input_formatter", "output_formatter", "init_handler", "prediction_handler")


def _parse(file: Path) -> ast.Module:
    try:
        compile(source := file.read_bytes(), file.name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        python = "{}.{}".format(*sys.version_info)
        advice = "; if it needs the image's Python 3.12, run this under that"
        advice = advice if sys.version_info < (3, 12) else ""
        raise LoadError(f"Python {python} cannot compile it: {error}{advice}") from None
    return ast.parse(source)


def _empty_copy(node: ast.FunctionDef | ast.AsyncFunctionDef) -> Any:
    arguments, nothing = node.args, ast.Constant(None)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments.defaults = [nothing] * len(arguments.defaults)
    arguments.kw_defaults = [default and nothing for default in arguments.kw_defaults]
    keyword = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    namespace: dict[str, Any] = {}
    exec(f"{keyword} {node.name}({ast.unparse(arguments)}): pass", namespace)
    return namespace[node.name]


def _functions(module: ast.Module) -> dict[str, Any]:
    imported = {
        alias.asname or alias.name: f"{node.module or ''}.{alias.name}"
        for node in module.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    functions = {}
    for node in module.body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        functions[node.name] = function = _empty_copy(node)
        for written in map(ast.unparse, node.decorator_list):
            origin, _, name = imported.get(written, written).rpartition(".")
            if origin == "slotwise" and name in _HOOKS:
                setattr(function, MARK, name)
            elif origin.startswith("djl_python") and name in _DJL_MARKS:
                setattr(function, f"is_{name}", True)
            else:
                del functions[node.name]
                break
    return functions


def check_model_py(folder: Path, settings: Settings, of_adapter: bool = False) -> None:
    """Raise LoadError if the load would."""
    file, named = folder / "model.py", None if of_adapter else settings.output_formatter
    module = _parse(file) if file.is_file() else ast.Module([], [])
    source, functions = ast.unparse(module), _functions(module)
    # The formatter may be imported, assigned or decorated. Only running the file would show that.
    is_hidden = named not in functions and (str(named) in source or "import *" in source)
    found = by_role(functions, None if named in OUTPUT_FORMATS or is_hidden else named)
    if of_adapter:
        check_adapter_roles(found)
    check_roles(found, settings)
