"""The Hypothesis strategy over scenarios."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from toolrt import Status
from toolrt._extras import requires_extra
from toolrt.testing._scenario import AnyTool, Call, Scenario, Sessions, Tools, labelled, named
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
    max_steps: int = 16,
    forced_closes: bool = False,
) -> st.SearchStrategy[Scenario]:
    """Draw timed calls, repeats, redeliveries, malformed calls, cancels, barge-ins and closes.

    Args:
        arguments: A strategy for some of the tools, by name, that gives a dict, a model or JSON
            text. The others get arguments from their schemas.
        sessions: How many, or a mapping from labels to the options of `Runtime.session`.
        max_steps: The length of the longest scenario.
        forced_closes: Also close with a timeout, which stops even a body that is not CANCELLABLE.
    """
    listed, labels = named(tools), labelled(sessions)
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
                kept = [key for key in drawn if pick((False, True))]
                drawn |= {key: earlier[key] for key in kept if key in (earlier or ())}
            return drawn

        writer = Writer(pick, fresh, listed, list(labels), forced_closes)
        step = st.builds(writer.step)  # One span for each, so that shrinking can delete it whole.
        # In two halves, because Hypothesis keeps most lists too short for a race.
        half = max_steps // 2
        steps = draw(st.lists(step, max_size=half))
        steps += draw(st.lists(step, min_size=1, max_size=max_steps - half))
        return Scenario(tools if isinstance(tools, Mapping) else listed, steps, sessions=labels)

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
