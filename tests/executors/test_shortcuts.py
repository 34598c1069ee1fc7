"""Standing still for a quick body changes nothing but the time that a call takes."""

import random

import pytest

from tests.executors.bodies import chore
from toolrt import CallFinished, CallProgress, Runtime, ToolCall
from toolrt._run import processes, threads


@pytest.mark.parametrize(("run_in", "module"), [(None, threads), ("process", processes)])
async def test_results_and_the_order_of_events_are_the_same(run_in, module, monkeypatch):
    pick = random.Random(0)
    steps = ["progress", "commit", "sleep", "fail"]
    turns = [
        [{"steps": pick.choices(steps, k=pick.randrange(3))} for _ in range(pick.choice([1, 1, 5]))]
        for _ in range(40)
    ]
    heard = {}

    def hear(event):
        if isinstance(event, CallProgress | CallFinished):
            heard.setdefault(event.call_id, []).append(getattr(event, "message", "end"))

    async with Runtime([chore.replace(run_in=run_in)], max_processes=1) as rt:
        rt.subscribe(hear)
        for seconds in (0, module.QUICK_SECONDS, 0.005):
            monkeypatch.setattr(module, "QUICK_SECONDS", seconds)
            for turn in turns:
                results = await rt.call_all(ToolCall("chore", args) for args in turn)
                for args, result in zip(turn, results, strict=True):
                    done = [*args["steps"], "fail"]
                    done = done[: done.index("fail")]
                    assert result.status == ("ok" if done == args["steps"] else "error")
                    assert result.content == f"did {done}"
                    assert heard[result.call_id] == [*["step"] * done.count("progress"), "end"]
