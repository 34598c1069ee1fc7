"""The parts that Gemini and Gemini Live share."""

from typing import Any

from toolrt.providers._ids import is_generated, place
from toolrt.providers._write.piece import Piece, spoken_name


def function_responses(outputs: list[Piece]) -> list[tuple[Piece, dict[str, Any]]]:
    """Give each output with its `functionResponse`, in the order of the calls."""
    # Without ids only position tells two calls of a tool apart, and late replies come in any order.
    if len(outputs) > 1 and all(place(piece.result.call_id) for piece in outputs):
        outputs = sorted(outputs, key=lambda piece: place(piece.result.call_id) or ())
    return [(piece, _function_response(piece)) for piece in outputs]


def user_turn(notes: list[Piece]) -> dict[str, Any]:
    parts = [part for note in notes for part in ({"text": note.text}, *inline_data(note))]
    return {"role": "user", "parts": parts}


def inline_data(piece: Piece) -> list[dict[str, Any]]:
    return [{"inlineData": {"mimeType": m.mime_type, "data": m.base64}} for m in piece.media]


def _function_response(piece: Piece) -> dict[str, Any]:
    result = piece.result
    # Always wrapped, or a tool's own "error" key would read as a failure.
    response = {"error" if result.is_error else "output": piece.text}
    echo = {} if is_generated(result.call_id) else {"id": result.call_id}
    return {**echo, "name": spoken_name(piece), "response": response}
