"""How many cases a slow test takes."""

import os


def cases(quick, *, full):
    """Give the quick count, or the full one if TOOLRT_FULL is set."""
    return full if os.environ.get("TOOLRT_FULL") else quick
