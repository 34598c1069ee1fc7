import re
import subprocess
import sys

from toolrt import Status
from toolrt.cli.demo import play
from toolrt.testing import run_virtual


def test_the_demo_shows_each_policy_at_work(capsys):
    run_virtual(play())
    rows = re.findall(r"call_(\d+) +(\w+)", capsys.readouterr().out)
    endings = {int(number): what for number, what in rows if what in list(Status)}
    assert [endings[number] for number in sorted(endings)] == [
        *("replaced", "ok"),
        *("ok", "rejected"),
        *("ok", "needs_confirmation", "ok"),
        *("cancelled", "ok"),
        "invalid",
    ]


def test_the_demo_ends_quietly_when_its_reader_leaves():
    command, pipe = [sys.executable, "-u", "-m", "toolrt", "demo"], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe) as process:
        next(line for line in process.stdout if b"requested" in line)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
