"""Finds the tools that `module:attribute` names."""

import difflib
import importlib
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from toolrt import Runtime, Tool, Toolset

__all__ = ["TargetError", "as_runtime", "find", "load"]


class TargetError(Exception):
    """The target cannot be used. The message is one line that says why."""


def load(spec: str) -> Runtime:
    """Give the runtime that `spec` names, or a new one for the tools that it names, unstarted."""
    return as_runtime(find(spec), spec)


def find(spec: str) -> object:
    """Import `package.module:attribute` or `path/to/file.py:attribute`."""
    source, _, attributes = spec.rpartition(":")
    if not source or not attributes:
        raise TargetError(f"{spec!r} is not module:attribute, such as shop.agent:tools")
    found: object = _import(source)
    for attribute in attributes.split("."):
        try:
            found = getattr(found, attribute)
        except AttributeError:
            nearest = difflib.get_close_matches(attribute, dir(found), 1)
            hint = f". Did you mean {nearest[0]!r}?" if nearest else ""
            raise TargetError(f"{source} has no attribute {attributes!r}{hint}") from None
        except Exception as error:  # From a property, or a module that loads lazily.
            raise TargetError(f"cannot read {spec}: {_explain(error)}") from error
    return found


def as_runtime(found: Any, spec: str) -> Runtime:
    # Asked of the module only if it is loaded, because the extra may be missing.
    if (mcp := sys.modules.get("toolrt.mcp")) is not None and isinstance(found, mcp.Server):
        found = found.runtime
    if isinstance(found, Runtime):
        return found
    if not isinstance(found, list | tuple | Mapping | Tool | Toolset):
        raise TargetError(
            f"{spec} is of type {type(found).__name__}. "
            "Name a list or mapping of tools, a Toolset or a Runtime"
        )
    try:
        return Runtime([found] if isinstance(found, Tool) else found)
    except (TypeError, ValueError) as error:
        raise TargetError(f"{spec}: {error}") from error


def _import(source: str) -> ModuleType:
    folder, name, path = os.getcwd(), source, None
    if source.endswith(".py"):
        path = Path(source).absolute()
        if not path.is_file():
            raise TargetError(f"there is no file {source!r}")
        folder, name = str(path.parent), path.stem
    if folder not in sys.path:  # An installed script, unlike `python -m`, leaves it out.
        sys.path.insert(0, folder)
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise TargetError(f"cannot import {source}: {_explain(error)}") from error
    if path is not None and not (module.__file__ and path.samefile(module.__file__)):
        raise TargetError(f"the module name {name!r} is taken. Rename {source}")
    return module


def _explain(error: BaseException) -> str:
    """Give the error, and the last line of a module's top level that it came through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
