"""Words one result for one API: its text, and the media that the API takes."""

import json
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from toolrt import Media, Status, ToolCall, ToolResult, portable_name
from toolrt.providers._write.texts import Texts

IMAGES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
PDF = "application/pdf"

_ALIASES = {"image/jpg": "image/jpeg", "audio/mp3": "audio/mpeg", "audio/x-wav": "audio/wav"}
# What could close a tag or start a line, and JSON would leave as it is.
_ESCAPES = {char: f"\\u{ord(char):04x}" for char in "<>\x85\u2028\u2029"}


@dataclass(frozen=True, kw_only=True)
class Style:
    """How one API takes results."""

    mime_types: Container[str] = ()
    media_follows: bool = False  # An output holds only text, so media goes in a user message.
    flags_errors: bool = False  # Otherwise the text has to say that the call failed.
    refuses_blank: bool = False
    counts_outputs: bool = False  # Outputs match calls by position, so an id may repeat.
    has_native_async: bool = False


class Piece(NamedTuple):
    result: ToolResult
    text: str
    media: list[Media]
    call: ToolCall | None = None  # The call that it answers, if `render` was given that.


def data_url(part: Media) -> str:
    return f"data:{part.mime_type};base64,{part.base64}"


def spoken_name(piece: Piece) -> str:
    """Give the tool's name as the model said it."""
    result = piece.result
    if piece.call:
        return piece.call.name
    return result.name if result.status is Status.UNKNOWN_TOOL else portable_name(result.name)


@dataclass(slots=True)
class Writer:
    style: Style
    texts: Texts
    media: bool

    def output(self, result: ToolResult, call: ToolCall | None) -> Piece:
        text, media = self._content(result)
        if self.style.refuses_blank and not text.strip():
            text = self.texts.empty.format(name=portable_name(result.name))
        if not self.style.flags_errors and result.is_error:
            text = self.texts.error.format(name=portable_name(result.name), content=text)
        return Piece(result, _encodable(text), media, call)

    def update(self, result: ToolResult) -> Piece:
        text, media = self._content(result)
        facts = {"status": result.status, "final": result.final, "content": text}
        if result.parent is not None:
            facts = {"called_by": result.parent, **facts}
        return Piece(result, _mark(self.texts.update, result, facts), media)

    def attachment(self, output: Piece) -> Piece:
        return output._replace(text=_mark(self.texts.attachment, output.result, {}))

    def _content(self, result: ToolResult) -> tuple[str, list[Media]]:
        if not result.parts:
            return result.content, []
        lines = [result.content] if result.content else []
        media = []
        for part in result.parts:
            mime_type = part.mime_type.partition(";")[0].strip().lower()
            mime_type = _ALIASES.get(mime_type, mime_type)
            if self.media and part.data and mime_type in self.style.mime_types:
                media.append(type(part)(part.data, mime_type, part.name))
            else:
                name = portable_name(result.name)
                lines.append(
                    self.texts.unsent.format(name=name, kind=part.kind, mime_type=mime_type)
                )
        return "\n".join(lines), media


def _mark(template: str, result: ToolResult, facts: dict[str, object]) -> str:
    name = portable_name(result.name)
    data = json.dumps({"name": name, "call_id": result.call_id, **facts}, ensure_ascii=False)
    for char, escape in _ESCAPES.items():
        data = data.replace(char, escape)
    return _encodable(template.format(name=name, data=data))


def _encodable(text: str) -> str:
    # A lone surrogate, as in a file name that is not UTF-8, would make the SDK raise.
    return text if text.isascii() else text.encode(errors="replace").decode()
