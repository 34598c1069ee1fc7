import os
import re
import subprocess
import sys

import psutil

from toolrt import Status
from toolrt.cli.demo import Timeline, play
from toolrt.testing import run_virtual


def test_the_demo_shows_each_policy_at_work(capsys):
    async def scenes():
        await play(Timeline())

    run_virtual(scenes())
    rows = re.findall(r"call_(\d+) +(\w+)", capsys.readouterr().out)
    endings = {int(number): what for number, what in rows if what in list(Status)}
    assert [endings[number] for number in sorted(endings)] == [
        *("replaced", "ok"),
        *("ok", "rejected"),
        *("ok", "needs_confirmation", "ok"),
        *("cancelled", "ok"),
        "invalid",
    ]


def test_the_demo_kills_a_real_worker_charges_once_and_leaves_nothing(tmp_path):
    command = [sys.executable, "-W", "error", "-m", "toolrt", "demo"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    steps = re.findall(r"call_11 +(\w+)", done.stdout)
    assert steps == ["requested", "retried", "unknown", "retried", "ok"]
    assert done.stdout.endswith(" 1 charge\n")
    assert not psutil.pid_exists(int(re.search(r"kill -9 (\d+)", done.stdout)[1]))
    assert list(tmp_path.iterdir()) == []


def test_the_demo_ends_quietly_when_its_reader_leaves():
    command, pipe = [sys.executable, "-u", "-m", "toolrt", "demo"], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe) as process:
        next(line for line in process.stdout if b"requested" in line)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
