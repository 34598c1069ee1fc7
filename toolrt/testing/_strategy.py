"""The Hypothesis strategy over scenarios."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from toolrt import Status
from toolrt._extras import requires_extra
from toolrt.testing._scenario import (
    AnyTool,
    Call,
    Scenario,
    Sessions,
    Tools,
    counted,
    labelled,
    named,
)
from toolrt.testing._schemas import from_parameters
from toolrt.testing._simulate import simulate
from toolrt.testing._writer import Writer

with requires_extra("testing"):
    import hypothesis
    from hypothesis import strategies as st
    from hypothesis.errors import NoSuchExample

T = TypeVar("T")


def scenarios(
    tools: Tools,
    *,
    arguments: Mapping[str, st.SearchStrategy[Any]] | None = None,
    sessions: Sessions = 1,
    workers: int = 0,
    max_steps: int = 48,
    forced_closes: bool = False,
) -> st.SearchStrategy[Scenario]:
    """Draw timed calls, repeats, redeliveries, malformed calls, cancels, barge-ins and closes.

    Most scenarios also bring a call to one of its awaits, upset it there, and then send it again.

    Args:
        arguments: A strategy for some of the tools, by name, that gives a dict, a model or JSON
            text. The others get arguments from their schemas.
        sessions: How many, or a mapping from labels to the options of `Runtime.session`.
        workers: With 1 or more, each has a coordinator on one store in memory, and may crash.
        max_steps: The length of the longest scenario.
        forced_closes: Also close with a timeout, which stops even a body that is not CANCELLABLE.
    """
    listed, labels = named(tools), labelled(sessions)
    crashes = counted(workers) > 0
    own = {} if arguments is None else arguments
    if not isinstance(own, Mapping) or not all(
        isinstance(each, st.SearchStrategy) for each in own.values()
    ):
        raise TypeError(
            "`arguments` maps a tool's name to one strategy for all its arguments, such as "
            "{'book': st.fixed_dictionaries({'seat': st.just('1A')})}"
        )
    names = [tool.name for tool in listed]
    if not listed or own.keys() - names:
        raise ValueError(f"scenarios needs tools, and `arguments` may name only those: {names}")
    if max_steps < 1:
        raise ValueError(f"max_steps must be at least 1, not {max_steps!r}")
    strategies = {
        tool.name: own[tool.name] if tool.name in own else _from_schema(tool) for tool in listed
    }

    @st.composite
    def scenario(draw: st.DrawFn) -> Scenario:
        def pick(options: Sequence[T]) -> T:
            return options[draw(st.sampled_from(range(len(options))))]

        def fresh(tool: AnyTool, earlier: Any) -> Any:
            drawn = to_jsonable_python(draw(strategies[tool.name]), by_alias=True)
            if tool.name not in own:  # Near repeats, such as one seat for two people.
                kept = [key for key in drawn if pick((False, True, True))]
                drawn |= {key: earlier[key] for key in kept if key in (earlier or ())}
            return drawn

        writer = Writer(pick, fresh, listed, list(labels), forced_closes, crashes)
        # One span for each part, so that shrinking can delete it whole.
        story = st.builds(lambda: writer.story() if pick((False, *[True] * 5)) else [])
        step = st.builds(lambda: [writer.step()])
        # Most of Hypothesis's examples are small changes to an earlier one, so each has to try
        # many things. And it keeps most lists short.
        parts = [draw(story) for _ in range(max(1, max_steps // 8))]
        parts += draw(st.lists(step, max_size=max_steps // 8))
        parts += draw(st.lists(step, max_size=max_steps // 8 + 1))
        steps = [step for each in parts for step in each][:max_steps] or [writer.step()]
        own_tools = tools if isinstance(tools, Mapping) else listed
        return Scenario(own_tools, steps, sessions=labels, workers=workers)

    return scenario()


def _from_schema(tool: AnyTool) -> st.SearchStrategy[Any]:
    """Refuse a strategy that never gets the body to run, under which any property would hold."""
    strategy = from_parameters(tool)
    if hypothesis.currently_in_test_context():  # Hypothesis allows no search within a search.
        return strategy
    probe = tool.replace(needs_approval=True, enabled=None)  # Validates, and runs nothing.
    refusal = ""

    def is_valid(arguments: Any) -> bool:
        nonlocal refusal
        (result,) = simulate(Scenario([probe], [Call(tool.name, arguments)])).results()
        refusal = result.content
        return result.status is not Status.INVALID

    search = hypothesis.settings(
        max_examples=100, phases=[hypothesis.Phase.generate], database=None, deadline=None
    )
    try:
        hypothesis.find(strategy, is_valid, settings=search, random=Random(0))
    except NoSuchExample:
        raise ValueError(
            f"Tool {tool.name!r} refuses the arguments drawn from its schema, so its body would "
            f"never run. Pass a strategy for it in `arguments`. The last refusal was: {refusal}"
        ) from None
    return strategy
