"""The `toolrt` command."""

import argparse
import asyncio
from collections.abc import Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="toolrt")
    parser.add_subparsers(required=True, dest="command").add_parser("demo")
    parser.parse_args(argv)
    from toolrt.cli.demo import play

    asyncio.run(play())
    return 0
