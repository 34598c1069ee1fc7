"""A quick part of what `python -m tests.testing.wrong_tools` measures."""

import pytest

from tests.effort import cases
from tests.testing.wrong_tools import CASES, search


@pytest.mark.parametrize("name", list(CASES)[:: cases(3, full=1)])
def test_a_wrong_tool_is_found_and_its_correction_passes(name):
    assert search(name, 0) is not None
    assert search(name, 0, fixed=True, examples=cases(15, full=100)) is None
