"""Property tests for tools: real bodies on a real runtime, under any schedule, in virtual time."""

from toolrt.testing._records import Run
from toolrt.testing._scenarios import scenarios
from toolrt.testing._simulate import simulate
from toolrt.testing._steps import (
    Call,
    CallAll,
    Cancel,
    Close,
    GiveUp,
    Interrupt,
    Reopen,
    Scenario,
    Shutdown,
    Step,
    TakeUpdates,
    Tick,
    Wait,
)
from toolrt.testing._trace import Trace
from toolrt.testing._virtual import Stalled, run_virtual

__all__ = [
    "Call",
    "CallAll",
    "Cancel",
    "Close",
    "GiveUp",
    "Interrupt",
    "Reopen",
    "Run",
    "Scenario",
    "Shutdown",
    "Stalled",
    "Step",
    "TakeUpdates",
    "Tick",
    "Trace",
    "Wait",
    "run_virtual",
    "scenarios",
    "simulate",
]
