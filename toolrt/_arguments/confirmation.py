"""The extra argument with which a model confirms that it means to repeat a call."""

from pydantic_core import to_json

from toolrt._arguments.parse import InvalidArguments, fault, parse_object, refuse_rounding
from toolrt._arguments.repair import decode
from toolrt._arguments.shape import Schema

__all__ = ["CONFIRM", "split_confirmation", "with_confirmation"]

CONFIRM = "confirm_duplicate"


def with_confirmation(schema: Schema) -> Schema:
    """Give the schema that the model sees for a `confirm` tool."""
    added = {
        "type": "boolean",
        "description": (
            "Leave this out at first. Set it to true only after being told that a call like "
            "this is already running, and only if another is really wanted."
        ),
    }
    return {**schema, "properties": {**schema.get("properties", {}), CONFIRM: added}}


def split_confirmation(text: str, *, has_decimals: bool = False) -> tuple[str, bool]:
    """Give the arguments without the confirmation, and whether it was true."""
    # An escape is the only other way to spell the key.
    if CONFIRM not in text and "\\u00" not in text:
        return text, False
    data, text = parse_object(text)
    if CONFIRM not in data:
        return text, False
    if has_decimals:  # The digits would be gone from the text that is written below.
        refuse_rounding(text)
    sent = data.pop(CONFIRM)
    answer = decode(sent) if type(sent) is str else sent
    if answer is not None and type(answer) is not bool:
        raise InvalidArguments(fault([CONFIRM], "Input should be true or false"))
    return to_json(data).decode(), answer is True
