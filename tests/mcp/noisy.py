"""The shop, in a module that prints as it is imported."""

import os

from tests.mcp.shop import runtime

print("from an import", end="")
os.write(1, b"from an import's descriptor")

__all__ = ["runtime"]
