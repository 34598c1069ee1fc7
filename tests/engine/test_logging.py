import logging
import subprocess
import sys

import pytest
import structlog

from toolrt import RunContext, tool


@tool
async def leaky(password: str, ctx: RunContext):
    ctx.log.warning("from the body", extra_field=1)
    raise ValueError("bad\nERROR forged line \x1b[2J")


@pytest.fixture
def configured():
    yield structlog.configure
    structlog.reset_defaults()


async def test_without_structlog_configured_lines_go_to_the_standard_logger(start, caplog, capsys):
    caplog.set_level(logging.DEBUG, "toolrt")
    rt = await start(leaky)
    await rt.call("leaky", {"password": "hunter2"}, call_id="c\n\x1b%s")
    events = ["call started", "from the body", "call failed", "call finished"]
    assert [record.message.split(" tool=")[0] for record in caplog.records] == events
    assert {record.name for record in caplog.records} == {"toolrt"}
    assert caplog.records[2].exc_info[0] is ValueError
    for leak in ("hunter2", "\x1b", "\nERROR forged"):
        assert leak not in "\n".join(map(logging.Formatter().format, caplog.records))
    assert capsys.readouterr().out == ""


async def test_payloads_are_logged_when_asked_for(start, caplog):
    caplog.set_level(logging.DEBUG, "toolrt")
    await (await start(leaky, log_payloads=True)).call("leaky", {"password": "hunter2"})
    assert "hunter2" in caplog.text


async def test_the_host_s_structlog_configuration_is_followed(start, configured):
    capture = structlog.testing.LogCapture()
    configured([capture], wrapper_class=structlog.make_filtering_bound_logger(logging.INFO))
    rt = await start(leaky)
    async with rt.session("s", tenant="t") as session:
        await session.call("leaky", {"password": "x"}, call_id="c")
    body, failure = capture.entries
    bound = {"tool": "leaky", "call_id": "c", "session_id": "s", "tenant": "t"}
    assert body == {"event": "from the body", "log_level": "warning", "extra_field": 1, **bound}
    assert failure.items() >= bound.items()
    assert "ValueError" in failure["exception"]


async def test_structlog_s_console_shows_no_locals(start, configured, capsys):
    configured(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    await (await start(leaky)).call("leaky", {"password": "hunter" + str(2)})
    printed = capsys.readouterr().err
    assert "call failed" in printed
    assert "hunter2" not in printed
    assert "\x1b[2J" not in printed


async def test_a_broken_log_processor_costs_no_answer(start, configured):
    configured([lambda *_: 1 / 0])
    assert (await (await start(leaky)).call("leaky", {"password": ""})).status == "error"


def test_by_default_errors_reach_stderr_and_nothing_reaches_stdout():
    program = """
import asyncio, toolrt
async def fail(ctx: toolrt.RunContext):
    ctx.log.info("quiet")
    1 / 0
async def main():
    async with toolrt.Runtime([toolrt.tool(fail)]) as rt:
        await rt.call("fail")
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
    assert "ZeroDivisionError" in done.stderr
    assert "quiet" not in done.stderr


async def test_fields_suit_a_standard_record(start, configured, caplog):
    configured(
        [structlog.stdlib.render_to_log_kwargs], logger_factory=structlog.stdlib.LoggerFactory()
    )
    await (await start(leaky)).call("leaky", {"password": ""})
    assert [(r.message, r.tool) for r in caplog.records] == [
        ("from the body", "leaky"),
        ("call failed", "leaky"),
    ]
