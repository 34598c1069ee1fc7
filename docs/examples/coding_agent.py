"""A coding agent's tools. Run it to play three turns of a model in a scratch folder.

The tools work in the current folder, with your permissions. They are not a sandbox.
"""

import asyncio
import contextlib
import io
import os
import re
import tempfile
from pathlib import Path

from toolrt import CommandResult, Resource, RunContext, Runtime, ToolCall, ToolError, ToolFlag, tool

CANCELLABLE = ToolFlag.CANCELLABLE
files = Resource("file", within="global")
its_file = files.by(lambda args: os.path.realpath(args["path"]))


@tool(read_only=True, reads=its_file)
def read(path: str) -> str:
    """Read a text file."""
    try:
        return Path(path).read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise ToolError(str(error)) from error


@tool(writes=its_file)
def edit(path: str, old: str, new: str) -> str:
    """Replace the one place where `old` occurs in a file."""
    text = read(path)
    if (count := text.count(old)) != 1:
        raise ToolError(f"`old` occurs {count} times in {path}. It must occur once.")
    Path(path).write_text(text.replace(old, new), encoding="utf-8")
    return "Edited."


# In a process, because a model's regular expression may never finish.
@tool(read_only=True, reads=files, run_in="process", flags=CANCELLABLE, timeout=10)
def search(pattern: re.Pattern[str], glob: str = "*") -> list[str]:
    """Find the lines that match a regular expression."""
    return [
        f"{path}:{number}: {line}"
        for path in sorted(filter(Path.is_file, Path().rglob(glob)))
        for number, line in enumerate(path.read_text("utf-8", "replace").splitlines(), 1)
        if pattern.search(line)
    ]


@tool(writes=files, flags=CANCELLABLE, timeout=120)
async def shell(command: str, ctx: RunContext) -> CommandResult:
    """Run a shell command."""
    return await ctx.run_command(["sh", "-c", command], max_output=2000)


@tool(writes=files, run_in="process", max_memory=500_000_000, flags=CANCELLABLE, timeout=30)
def python(code: str) -> str:
    """Run Python code, and give what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(code, {})
        except MemoryError:
            raise
        except Exception as error:
            raise ToolError(f"{printed.getvalue()}{error!r}") from error
    return printed.getvalue()


async def main():
    turns = [
        [  # The read and the search see the edit.
            ToolCall("edit", {"path": "app.py", "old": "41", "new": "42"}),
            ToolCall("read", {"path": "./app.py"}),
            ToolCall("search", {"pattern": r"answer = \d+"}),
        ],
        [ToolCall("shell", {"command": "yes | head -c 50000000; echo finished"})],
        [
            ToolCall("shell", {"command": "sleep 600 & echo started $!; wait"}),
            ToolCall("python", {"code": "print(len(bytearray(10**9)))"}),
        ],
    ]
    async with Runtime([read, edit, search, shell.replace(timeout=2), python]) as runtime:
        for turn in turns:
            for result in await runtime.call_all(turn):
                print(f"{result.name}: {result.status.value}: {result.content[-120:]!r}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("app.py").write_text("answer = 41\n")
        asyncio.run(main())
