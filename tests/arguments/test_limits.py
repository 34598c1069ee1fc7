import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_hostile_arguments_are_answered_within_the_caps():
    command = [sys.executable, "-m", "tests.arguments.hostile"]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert child.returncode == 0, child.stdout[-300:] + child.stderr[-2000:]
