import subprocess
import sys
from pathlib import Path

import pytest


def test_mypy_infers_the_types_and_catches_wrong_use():
    pytest.importorskip("mypy")
    usage = Path(__file__).with_name("usage.py")
    command = [sys.executable, "-m", "mypy", usage]  # Strict, by pyproject.toml.
    mypy = subprocess.run(command, cwd=usage.parents[2], capture_output=True, text=True)
    assert mypy.returncode == 0, mypy.stdout + mypy.stderr
