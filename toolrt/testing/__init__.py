"""Property tests for tools: real bodies on a real runtime, under any schedule, in virtual time."""

from toolrt.testing._virtual import Stalled, run_virtual

__all__ = ["Stalled", "run_virtual"]
