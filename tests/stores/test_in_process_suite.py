"""The in-process tests, unchanged. Here `start` gives each runtime a coordinator."""

import pytest

from tests.engine.test_duplicates import *  # noqa: F403
from tests.engine.test_limits import (
    test_two_bodies_that_redeliver_each_other_do_not_wait_for_ever,  # noqa: F401
)
from tests.engine.test_remember import *  # noqa: F403
from tests.engine.test_unknown import *  # noqa: F403

pytestmark = pytest.mark.stores(
    "memory", "sqlite", "postgres", "redis", "cluster", by_default="memory"
)
