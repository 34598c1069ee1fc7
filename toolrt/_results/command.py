"""What `RunContext.run_command` gives."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CommandResult:
    """How a program ended.

    Attributes:
        returncode: Its exit status, minus the number of the signal that killed it, or 127 if it
            could not be started.
        output: Its stdout and stderr together. Past `max_output`, the middle is left out.
        timed_out: It was killed because `timeout` had passed.
    """

    returncode: int
    output: str
    timed_out: bool = False
