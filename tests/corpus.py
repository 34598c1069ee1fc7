"""Finds the public test data, which is not part of the repository."""

import os
from pathlib import Path

import pytest


def corpus(folder):
    """Give a folder of the corpus, or skip the test."""
    root = os.environ.get("TOOLRT_CORPUS")
    if not root:
        pytest.skip("TOOLRT_CORPUS is not set, so the public test data cannot be found")
    return Path(root) / folder
