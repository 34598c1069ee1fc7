"""A pytest plugin that gets mutmut each verdict quickly. See docs/mutation.md."""

import os

import pytest
from hypothesis import Phase, settings


def pytest_configure():
    # A mutant needs only to fail, and shrinking takes far longer than that.
    settings.register_profile("mutants", settings.default, phases=[Phase.generate])
    settings.load_profile("mutants")


def under_a_mutant():
    return "__mutmut_" in os.environ.get("MUTANT_UNDER_TEST", "")


def pytest_collection_modifyitems(items):
    for item in items:
        if under_a_mutant() and item.path.parent.name != "scheduler":  # Those compute, not wait.
            item.add_marker(pytest.mark.timeout(3, method="thread"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call):
    # The teardown of a broken runtime may hang, and a failure has already cancelled the timeout.
    if under_a_mutant() and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
        os._exit(1)
