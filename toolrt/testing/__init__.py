"""Property tests for tools: real bodies on a real runtime, under any schedule, in virtual time.

A test passes through the modules in this order:

    _strategy   draws a `_scenario`, through `_writer`, with arguments from `_schemas`
    _simulate   plays it on the loop of `_virtual`, where `_threads` take turns
    _watch_*    fill `_records` with what the host and the bodies saw
    _trace      shows those, and has `_promises` judge them
"""

from toolrt.testing._records import Run
from toolrt.testing._scenario import (
    Call,
    CallAll,
    Cancel,
    Close,
    Crash,
    Delay,
    GiveUp,
    Interrupt,
    Reach,
    Reopen,
    Scenario,
    Shutdown,
    Step,
    TakeUpdates,
    Tick,
    Wait,
)
from toolrt.testing._simulate import simulate
from toolrt.testing._strategy import scenarios
from toolrt.testing._trace import Trace
from toolrt.testing._virtual import Stalled, run_virtual

__all__ = [
    "Call",
    "CallAll",
    "Cancel",
    "Close",
    "Crash",
    "Delay",
    "GiveUp",
    "Interrupt",
    "Reach",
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
