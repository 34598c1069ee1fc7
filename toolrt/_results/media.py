"""Images, audio and files that a tool returns beside its text."""

import base64
from typing import Any, ClassVar


# Not a dataclass, on purpose: the JSON encoder must find a part unknown, so that it hands it
# to `content.render` wherever in a return value it sits.
class Media:
    """The base of `Image`, `Audio` and `File`. Return one alone, or anywhere inside a value."""

    __slots__ = ("data", "mime_type", "name")
    kind: ClassVar[str]

    def __init__(self, data: bytes, mime_type: str, name: str | None = None) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data must be raw bytes, not {type(data).__name__}; decode it first")
        if "/" not in mime_type:
            raise ValueError(f"mime_type must look like 'image/png', not {mime_type!r}")
        self.data = bytes(data)
        self.mime_type = mime_type
        self.name = name

    @property
    def base64(self) -> str:
        """The data, as most wire formats carry it."""
        return base64.b64encode(self.data).decode("ascii")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Media) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(<{len(self.data)} bytes>, {self.mime_type!r}, {self.name!r})"

    def _fields(self) -> tuple[object, ...]:
        return self.kind, self.mime_type, self.name, self.data


class Image(Media):
    """A picture, such as `Image(data, "image/png")`."""

    __slots__ = ()
    kind = "image"


class Audio(Media):
    """A recording, such as `Audio(data, "audio/wav")`."""

    __slots__ = ()
    kind = "audio"


class File(Media):
    """A document, such as `File(data, "application/pdf", "invoice.pdf")`."""

    __slots__ = ()
    kind = "file"


_KINDS = {cls.kind: cls for cls in (Image, Audio, File)}


def dump(part: Media) -> dict[str, Any]:
    return {"kind": part.kind, "mime_type": part.mime_type, "name": part.name, "data": part.base64}


def load(record: dict[str, Any]) -> Media:
    data = base64.b64decode(record["data"], validate=True)
    return _KINDS[record["kind"]](data, record["mime_type"], record["name"])
