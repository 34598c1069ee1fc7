"""Every text that the runtime writes for the model."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from string import Formatter
from typing import TypeAlias

from toolrt import _log

Template: TypeAlias = str | Callable[..., str]


@dataclass(frozen=True, kw_only=True)
class Messages:
    """The texts for the model. Pass the ones to change: `Messages(denied="Nope.")`.

    Each is a `str.format` template, or a function that takes the same fields as keywords.
    A text may use `{name}`, `{call_id}` and the fields that its default uses; `attachment`,
    `omitted` and the `*_call` phrases have only their default's.
    """

    unknown_tool: Template = "There is no tool named {name}. The nearest tools are: {nearest}."
    no_tools: Template = "There is no tool named {name}, and no tools are available."
    invalid: Template = (
        "{name} did not run, because its arguments are invalid. Fix them and call again.\n{faults}"
    )
    incomplete: Template = (
        "{name} did not run, because the call was cut off before it was complete. "
        "Send the whole call again if it is still needed."
    )

    error: Template = "{name} failed with an internal error."
    unserializable: Template = (
        "{name} ran successfully, but its result is not available as text. Do not retry."
    )
    truncated: Template = "\n[Cut off: the full content has {length} characters.]\n"
    attachment: Template = "[{kind}: {mime_type}]"
    omitted: Template = "[{type}: not available as text]"
    running: Template = (
        "{name} has not finished. It is running in the background, and its result will follow. "
        "Latest update: {update}"
    )

    own_call: Template = "id {other_id}"
    foreign_call: Template = "a call from another conversation"
    rejected: Template = (
        "{name} did not run, because it is already in progress ({other}). Wait for that result, "
        "and call again only if this call was for something else."
    )
    not_cancellable: Template = (
        "{name} did not run. It is already in progress ({other}), and that call cannot be "
        "replaced because the tool is not cancellable. Wait for that result."
    )
    committed: Template = (
        "{name} did not run. It is already in progress ({other}), and that call cannot be "
        "replaced because it has committed. Wait for that result."
    )
    needs_confirmation: Template = (
        "{name} did not run, because it is already in progress ({other}). If the user wants it "
        "to run again, repeat the call with confirm_duplicate set to true."
    )
    busy_elsewhere: Template = (
        "{name} did not run, because it is already in progress ({other}). That result will not "
        "come here, so try again later if it is still needed."
    )
    repeated: Template = (
        "{name} did not run, because it repeats a call of the same turn ({other}), which has ended."
    )
    repeated_unconfirmed: Template = (
        "{name} did not run, because it repeats a call of the same turn ({other}). If the user "
        "wants it to run again, repeat the call with confirm_duplicate set to true."
    )
    already_done: Template = (
        "{name} has been done already, and did not run again. Its result is no longer kept. "
        "Do not retry."
    )
    done_differently: Template = (
        "{name} did not run, because it has been done already with other arguments. "
        "That call's result: {result}"
    )
    not_kept: Template = "(no longer kept)"
    deadlock: Template = "{name} did not run, because it would wait for the call that made it."
    needs_approval: Template = "{name} has not run. It needs a person's approval first."
    denied: Template = "{name} did not run, because approval was denied. Do not retry."
    overloaded: Template = "{name} did not run, because the system is overloaded. Try again later."

    cancelled_waiting: Template = "{name} was cancelled. It never started."
    cancelled_running: Template = (
        "{name} was cancelled. It was stopped before it finished, and may have done part of "
        "its work."
    )
    replaced_waiting: Template = "{name} was replaced by a newer call. It never started."
    replaced_running: Template = (
        "{name} was replaced by a newer call. It was stopped before it finished."
    )
    timed_out: Template = (
        "{name} timed out. It was stopped before it finished, and may have done part of its work."
    )
    overdue: Template = (
        "{name} timed out, but could not be stopped and may still take effect. Do not retry."
    )
    overdue_read_only: Template = "{name} timed out. If it does finish, its result will follow."
    waited_too_long: Template = (
        "{name} timed out while it waited for its turn. It never started, and can be called again."
    )
    partial_output: Template = "\nIts output so far:\n{output}"

    cut_short: Template = "{name} was cut short and changed nothing. It can be called again."
    outcome_unknown: Template = (
        "{name} was cut short and its outcome is unknown: it may or may not have taken effect. "
        "Check that before calling it again."
    )
    outcome_unknown_idempotent: Template = (
        "{name} was cut short and its outcome is unknown: it may or may not have taken effect. "
        "It is safe to repeat the call with the same arguments."
    )
    earlier_unknown: Template = (
        "{name} did not run again, because the outcome of an earlier call like it is unknown: "
        "that call may or may not have taken effect. Check that before calling it again."
    )
    took_effect: Template = "{name} has been checked: it did take effect."
    took_no_effect: Template = "{name} has been checked: it took no effect. It can be called again."

    cancel_done: Template = "Call {other_id} was cancelled."
    cancel_not_running: Template = "Call {other_id} is not running: it has finished, or is unknown."
    cancel_refused: Template = "Call {other_id} cannot be cancelled. Wait for its result."
    cancel_unknown: Template = (
        "It is not known whether call {other_id} was cancelled: it may still take effect."
    )

    def __post_init__(self) -> None:
        for field in fields(self):
            template = getattr(self, field.name)
            if template is field.default or callable(template):
                continue
            if not isinstance(template, str) or not template.strip():
                raise ValueError(f"Message {field.name!r} must be a non-empty string or a function")
            known = _fields_of(str(field.default))
            if field.name not in ("attachment", "omitted", "own_call", "foreign_call"):
                known |= {"name", "call_id"}
            if unknown := _fields_of(template) - known:
                raise ValueError(
                    f"Message {field.name!r} uses {sorted(unknown)}; its fields are {sorted(known)}"
                )

    def say(self, key: str, /, **values: object) -> str:
        """Fill in one text. A replacement that fails is logged, and the default stands in."""
        template = getattr(self, key)
        try:
            text = template(**values) if callable(template) else template.format_map(values)
            if not isinstance(text, str) or not text:
                raise TypeError(f"a message must be a non-empty string, not {text!r}")
        except BaseException as error:
            _log.error("message failed", error, key=key)
            return str(getattr(Messages, key)).format_map(values)
        return text


def _fields_of(template: str) -> set[str]:
    return {name for _, name, _, _ in Formatter().parse(template) if name is not None}
