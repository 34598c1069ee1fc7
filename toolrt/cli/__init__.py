"""The `toolrt` command. `command_line` reads it, and hands it to the `run` of one module."""

from toolrt.cli.command_line import main

__all__ = ["main"]
