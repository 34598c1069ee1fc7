"""Ids for the calls that arrive without one."""

import itertools
import os

_serials = itertools.count(1)
_id_prefix = ""


def _choose_id_prefix() -> None:
    global _id_prefix
    _id_prefix = f"toolrt_{os.urandom(6).hex()}_"


_choose_id_prefix()
if hasattr(os, "register_at_fork"):  # Equal ids from two workers would pass for redeliveries.
    os.register_at_fork(after_in_child=_choose_id_prefix)


def new_call_id() -> str:
    return f"{_id_prefix}{next(_serials)}"
