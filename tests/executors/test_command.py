import asyncio
import enum
import os
import signal
import tracemalloc
from pathlib import Path

import anyio
import psutil
import pytest

from tests.executors.bodies import FAMILY
from tests.executors.helpers import alive, is_dead, linux_only, nothing_left, until
from toolrt import Cancelled, RunContext, Runtime, ToolFlag, tool
from toolrt._run.command import run_command


class Context:
    cancel_requested = False

    def __init__(self):
        self.lines = asyncio.Queue()
        self.progress = self.lines.put_nowait

    def reported(self):
        return [self.lines.get_nowait() for _ in range(self.lines.qsize())]

    def sh(self, script, **options):
        return run_command(self, ["sh", "-c", script], **options)


@pytest.fixture
async def ctx():
    with nothing_left():
        yield Context()


async def test_it_gives_the_status_and_both_streams_and_reports_each_line(ctx):
    result = await ctx.sh(r"echo one; echo two >/dev/stderr; printf '50%%\r\n\nend'; exit 3")
    assert (result.returncode, result.timed_out) == (3, False)
    assert result.output == "one\ntwo\n50%\r\n\nend"
    assert ctx.reported() == ["one", "two", "50%", "end"]


async def test_no_shell_reads_the_arguments(ctx):
    result = await run_command(ctx, ["printf", "%s|", "$HOME; *", "", Path("é")])
    assert result.output == "$HOME; *||é|"


async def test_it_takes_a_folder_an_environment_and_input(ctx, tmp_path):
    assert (await ctx.sh("pwd -P", cwd=tmp_path)).output == f"{tmp_path.resolve()}\n"
    assert (await run_command(ctx, ["env"], env={"A": "1"})).output == "A=1\n"
    assert (await ctx.sh("wc -c", input="é" * 500_000)).output.strip() == "1000000"
    assert (await ctx.sh("cat")).output == ""


async def test_a_program_that_writes_to_a_closed_pipe_ends_quietly(ctx):
    assert (await ctx.sh("yes | head -1")).output == "y\n"


async def test_a_signal_is_a_negative_status(ctx):
    assert (await ctx.sh("kill -TERM $$")).returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("argv", "cwd", "cause"),
    [
        (["no-such-program"], None, "no-such-program"),
        (["true"], "/no/such/folder", "/no/such/folder"),
        (["echo", "\0"], None, "null"),
    ],
)
async def test_a_program_that_cannot_start_says_why(ctx, argv, cwd, cause):
    result = await run_command(ctx, argv, cwd=cwd)
    assert result.returncode == 127
    assert cause in result.output


@pytest.mark.parametrize("argv", ["ls -l", []])
async def test_argv_must_be_a_list(ctx, argv):
    with pytest.raises(TypeError, match="'sh', '-c'"):
        await run_command(ctx, argv)


async def test_a_character_may_be_split_between_reads_or_be_invalid(ctx, tmp_path):
    os.mkfifo(tmp_path / "go")
    script = r"printf 'first\n\303'; cat go; printf '\251 \377\n'"
    task = asyncio.create_task(ctx.sh(script, cwd=tmp_path))
    assert await ctx.lines.get() == "first"
    (tmp_path / "go").write_text("")
    assert (await task).output == "first\né \ufffd\n"


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (10, "0123456789"),
        (9, "0123\n[... 1 characters left out ...]\n56789"),
        (1, "\n[... 9 characters left out ...]\n9"),
    ],
)
async def test_long_output_keeps_its_head_and_its_tail(ctx, limit, expected):
    assert (await ctx.sh("printf 0123456789", max_output=limit)).output == expected


@pytest.mark.parametrize("source", ["yes", "cat /dev/zero"])
async def test_a_flood_costs_neither_memory_nor_listeners(ctx, source):
    tracemalloc.start()
    try:
        result = await ctx.sh(f"echo first; {source} | head -c 50000000; echo; echo last")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.output[:6], result.output[-5:]) == ("first\n", "last\n")
    assert len(result.output) < 30_100
    assert peak < 5_000_000
    lines = ctx.reported()
    assert (len(lines) < 100_000, max(map(len, lines)) <= 1000, lines[-1]) == (True, True, "last")


@linux_only
async def test_a_cancel_kills_every_descendant_and_keeps_the_output(ctx):
    async def body():
        with pytest.raises(Cancelled) as raised:
            await ctx.sh(FAMILY)
        return str(raised.value)

    task = asyncio.create_task(body())
    line = await ctx.lines.get()
    assert len(alive(line.split())) == 3
    ctx.cancel_requested = True
    while not task.done():  # No number of cancels ends the wait for them.
        task.cancel()
        await asyncio.sleep(0.001)
    assert (task.result(), alive(line.split())) == (f"{line}\n", [])


@linux_only
@pytest.mark.parametrize("plain", [False, True])
async def test_a_cancelled_tool_loses_its_command(ctx, plain):
    def on_thread(ctx: RunContext):
        return anyio.from_thread.run(ctx.run_command, ["sh", "-c", FAMILY])

    async def on_loop(ctx: RunContext):
        return await ctx.run_command(["sh", "-c", FAMILY])

    shell = tool(on_thread if plain else on_loop, name="shell", flags=ToolFlag.CANCELLABLE)
    async with Runtime([shell]) as rt:
        handle = rt.submit("shell")
        rt.subscribe(lambda event: hasattr(event, "message") and ctx.progress(event.message))
        line = await ctx.lines.get()
        handle.interrupt()
        result = await handle.result()
    assert (result.status, alive(line.split())) == ("cancelled", [])
    assert plain or line in result.content


async def test_the_bodys_own_timeouts_work(ctx):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await ctx.sh("sleep 600")
    with pytest.raises(TimeoutError), anyio.fail_after(0):
        await ctx.sh("sleep 600")


async def test_a_timeout_is_a_result(ctx):
    result = await ctx.sh("sleep 600", timeout=0.01)
    assert (result.returncode, result.timed_out) == (-signal.SIGKILL, True)


@linux_only
async def test_what_a_program_leaves_running_ends_with_it(ctx):
    result = await ctx.sh(FAMILY.replace("wait", ""))
    assert (result.returncode, len(result.output.split())) == (0, 3)
    assert alive(result.output.split()) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_the_program_does_not_outlive_its_keeper(ctx, number):
    task = asyncio.create_task(ctx.sh("echo $$; exec sleep 600"))
    program = psutil.Process(int(await ctx.lines.get()))
    keeper = program.parent()
    await until(lambda: keeper.status() == psutil.STATUS_SLEEPING)
    keeper.send_signal(number)
    assert (await task).returncode == -signal.SIGKILL
    await until(lambda: is_dead(program.pid))


async def test_words_may_be_enums_or_paths():
    Word = enum.StrEnum("Word", ["loud"])
    argv = ["sh", "-c", 'echo "$0 $PLACE $MODE"', Word.loud]
    env = {"PLACE": Path("/srv"), "MODE": Word.loud}
    assert (await run_command(Context(), argv, env=env)).output == "loud /srv loud\n"


async def test_without_input_no_folder_has_to_be_writable(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert (await Context().sh("cat; echo done")).output == "done\n"
