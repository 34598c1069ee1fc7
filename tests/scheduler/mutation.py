"""A pytest plugin that gets mutmut each verdict quickly. See docs/contributing.md."""

import os

import pytest
from hypothesis import Phase, settings

# Many mutants hang, so the limit on a test is short, but for those that search.
SECONDS = {"test_interleavings": 30, "test_random_walks": 10, "test_state_machine": 90}


def pytest_configure():
    # A mutant needs only to fail, and shrinking takes far longer than that.
    settings.register_profile("mutants", settings.default, phases=[Phase.generate])
    settings.load_profile("mutants")


def under_a_mutant():
    return "__mutmut_" in os.environ.get("MUTANT_UNDER_TEST", "")


def pytest_collection_modifyitems(items):
    for item in items:
        if under_a_mutant():
            seconds = SECONDS.get(item.path.stem, 3)
            item.add_marker(pytest.mark.timeout(seconds, method="thread"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call):
    # The teardown of a broken runtime may hang, and a failure has already cancelled the timeout.
    if under_a_mutant() and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
        os._exit(1)
