"""The in-process policy tests, unchanged. Here `start` gives each runtime a coordinator."""

from tests.engine.test_duplicates import *  # noqa: F403
from tests.engine.test_remember import *  # noqa: F403
