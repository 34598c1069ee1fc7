"""A bounded map, for things whose end a framework does not announce."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")


class Recent(OrderedDict[Hashable, Value]):
    """Holds the entries that were set last."""

    def __init__(self, limit: int = 256) -> None:
        super().__init__()
        self._limit = limit

    def __setitem__(self, key: Hashable, value: Value) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._limit:
            self.popitem(last=False)
