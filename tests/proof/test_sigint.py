import signal
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, sys, uvloop
from toolrt import Runtime, tool

def pay():
    print("paying", flush=True)
    return sys.stdin.readline().strip()

async def pay_async():
    return await asyncio.to_thread(pay)

async def main():
    rt = Runtime([tool({body}, name="pay")])
    try:
        async with rt:
            try:
                await rt.call("pay")
            finally:
                print("released", flush=True)
    finally:
        print(*[(result.status.value, result.content) for result in rt.take_updates()])

{loop}.run(main())
"""


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("body", ["pay", "pay_async"])
def test_a_call_that_is_not_cancellable_finishes_after_ctrl_c(body, loop):
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM.format(body=body, loop=loop)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        assert child.stdout.readline() == "paying\n"
        child.send_signal(signal.SIGINT)
        assert child.stdout.readline() == "released\n"
        out, err = child.communicate("receipt\n")
    assert out == "('ok', 'receipt')\n"
    assert err.rstrip().endswith("KeyboardInterrupt")
