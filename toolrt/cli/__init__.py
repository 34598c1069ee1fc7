"""The `toolrt` command."""

from toolrt.cli.arguments import main

__all__ = ["main"]
