"""A bounded map, for things whose end a framework does not announce."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")

_MAX_RECENT = 256


class Recent(OrderedDict[Hashable, Value]):
    """Holds the entries that were set last."""

    def __setitem__(self, key: Hashable, value: Value) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > _MAX_RECENT:
            self.popitem(last=False)
