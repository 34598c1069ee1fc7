"""Gives a worker process the host's `__main__`, without running the host's program again.

The worker runs the script only as far as the statement that the host is still in, such as
`asyncio.run(main())`. So that statement needs no `if __name__ == "__main__"` round it.
"""

import ast
import math
import sys
import threading
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_NAME = "__mp_main__"  # As in multiprocessing, which then works in a body.


class Script(NamedTuple):
    path: str | None
    package: str | None
    line: float
    argv: list[str]


def describe() -> Script:
    """In the host. What the worker's copy defines is unpickled here as the original."""
    main = sys.modules["__main__"]
    if vars(main).get("__toolrt_loading__"):
        raise RuntimeError(
            "Importing the script made a call to a process tool. "
            "Put the code that runs it under `if __name__ == '__main__':`"
        )
    sys.modules.setdefault(_NAME, main)
    line = math.inf
    for frame, number in traceback.walk_stack(
        sys._current_frames()[threading.main_thread().ident or 0]
    ):
        if frame.f_globals is vars(main) and frame.f_code.co_name == "<module>":
            line = number
    return Script(getattr(main, "__file__", None), main.__package__, line, sys.argv)


def offer(script: Script) -> None:
    """In the worker. The script is run only if something is looked up in it."""

    def run_and_get(name: str) -> Any:
        if name.startswith("__") or script.path is None:
            raise AttributeError(name)
        del main.__getattr__
        tree = ast.parse(Path(script.path).read_bytes(), script.path)
        tree.body = [node for node in tree.body if (node.end_lineno or 0) < script.line]
        vars(main).update(__file__=script.path, __package__=script.package, __toolrt_loading__=True)
        exec(compile(tree, script.path, "exec", dont_inherit=True), vars(main))
        del main.__toolrt_loading__
        return getattr(main, name)

    main: Any = ModuleType(_NAME)
    main.__getattr__ = run_and_get
    sys.modules["__main__"] = sys.modules[_NAME] = main
    sys.argv = script.argv
