"""Plays a scenario's steps against a real runtime."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

from toolrt import ClosedError, Event, NotCancellableError, Runtime
from toolrt._extras import requires_extra
from toolrt.testing import _scenario as steps
from toolrt.testing._records import NEVER, Log, Opening
from toolrt.testing._scenario import Scenario
from toolrt.testing._trace import Trace
from toolrt.testing._virtual import Stalled, VirtualLoop, run_virtual
from toolrt.testing._watch_bodies import watch_middleware, watch_tool
from toolrt.testing._watch_sessions import Arrivals, WatchedSession, ask

with requires_extra("testing"):
    import hypothesis


def simulate(
    scenario: Scenario,
    *,
    listeners: Iterable[Callable[[Event], object]] = (),
    patience: float = 3600,
    **options: Any,
) -> Trace:
    """Run the scenario's real bodies on a real runtime, in virtual time.

    After the last step the calls are left to finish, and the runtime is closed. Under Hypothesis,
    a test that then fails shows the trace's timeline.

    Args:
        listeners: Subscribed to the runtime before the first step.
        patience: Virtual seconds in which no call ends, after which the rest count as endless.
        options: For the `Runtime`, such as `userdata`, `middleware` or `max_concurrency`.
    """
    if not isinstance(scenario, Scenario):
        raise TypeError(
            f"simulate takes a Scenario, such as @given(scenarios(...)) draws: {scenario!r}"
        )
    trace = Host(scenario, listeners, patience, options).run()
    if hypothesis.currently_in_test_context():
        hypothesis.note(trace.timeline)
        for result in trace.results():
            hypothesis.event(f"{result.name} is {result.status}")
    return trace


class Host:
    """Takes each step in a task of its own, as a server would."""

    def __init__(
        self,
        scenario: Scenario,
        listeners: Iterable[Callable[[Event], object]],
        patience: float,
        options: dict[str, Any],
    ) -> None:
        self._scenario = scenario
        self._patience = patience
        self._log = log = Log(lambda: self._loop.time(), options)
        self._progress = asyncio.Event()
        self.sessions: dict[str, WatchedSession] = {}
        self._opened: list[WatchedSession] = []
        self._tasks: dict[asyncio.Task[None], steps.Step] = {}
        arrivals = Arrivals(log, scenario.tools, self._progress.set)
        layers = list(options.get("middleware", ()))
        watchers: dict[str, Any] = {
            "middleware": [watch_middleware(m, log, i == 0) for i, m in enumerate(layers)],
            "instruments": [arrivals, *options.get("instruments", ())],
        }
        tools = [watch_tool(tool, log, outermost=not layers) for tool in scenario.tools]
        self._runtime: Runtime[Any] = Runtime(tools, **options | watchers)
        self._runtime.subscribe(arrivals.hear)
        for listener in listeners:
            log.has_listeners = True
            self._runtime.subscribe(listener)

    def run(self, task_factory: Any = None) -> Trace:
        try:
            run_virtual(self._play(task_factory))
        except Stalled as error:
            self._log.faults.append((7, str(error)))
        return Trace(self._scenario, self._log)

    async def _play(self, task_factory: Any) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, VirtualLoop)
        self._loop, log = loop, self._log
        loop.set_task_factory(task_factory)
        loop.set_exception_handler(self._on_loop_error)
        await self._runtime.start()
        for label in self._scenario.sessions:
            await self._open(label)
        log.steps = [NEVER] * len(self._scenario.steps)
        for index, step in enumerate(self._scenario.steps):
            if isinstance(step, steps.Wait | steps.Tick):
                await self._pause(index, step)
            else:
                self._tasks[loop.create_task(self._guard(index, step))] = step
        await asyncio.sleep(0)

        await self._outlast(lambda: any(call.finished is NEVER for call in log.calls))
        log.lingering = [call for call in log.calls if call.finished is NEVER]
        await self._come_back()
        # Closing and sweeping are a few waits of these lengths, unless the close is stuck.
        loop.limit(10 * (self._patience + log.options.get("cancel_grace", 5)))
        await self._shut_down(self._patience)
        await self._sweep()

    async def _pause(self, index: int, step: steps.Wait | steps.Tick) -> None:
        log = self._log
        began = log.now()
        if isinstance(step, steps.Tick):
            for _ in range(step.count):
                await asyncio.sleep(0)
        else:
            await (self._loop.next_jump() if step.seconds is None else asyncio.sleep(step.seconds))
        now = log.now()
        # In the timeline, a wait stands between the instant that it leaves and the next.
        log.steps[index] = now if now.time == began.time else began._replace(order=NEVER.order)
        self._compare_in_flight()

    async def _guard(self, index: int, step: steps.Step) -> None:
        self._log.steps[index] = self._log.now()
        try:
            await self._take(step)
        except (ClosedError, NotCancellableError):
            pass
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is not None and not task.cancelling():
                self._log.faults.append((1, f"{step!r} raised a stray CancelledError."))
        except (Exception, SystemExit) as error:
            self._log.faults.append((1, f"{step!r} raised {error!r}."))

    async def _take(self, step: steps.Step) -> None:
        if isinstance(step, steps.Shutdown):
            return await self._shut_down(step.timeout)
        assert isinstance(step, steps.InSession)
        session = self.sessions[step.session]
        match step:
            case steps.Call(via="call"):
                await session.call(steps.request_of(step))
            case steps.Call():
                handle = session.submit(steps.request_of(step))
                if step.via != "submit":
                    await getattr(handle, step.via)()
            case steps.CallAll():
                await session.call_all(map(steps.request_of, step.calls))
            case steps.Cancel():
                await session.cancel(step.id)
            case steps.GiveUp():
                self._give_up(step)
            case steps.Interrupt():
                session.interrupt(step.background)
            case steps.TakeUpdates():
                session.take_updates()
            case steps.Close():
                await session.aclose(step.timeout)
            case steps.Reopen():
                await self._open(step.session)
        return None

    def _give_up(self, wanted: steps.GiveUp) -> None:
        for task, step in self._tasks.items():
            if task is asyncio.current_task():
                return
            if isinstance(step, steps.Call | steps.CallAll) and step.session == wanted.session:
                calls = step.calls if isinstance(step, steps.CallAll) else [step]
                if (
                    any(c.id == wanted.id for c in calls)
                    and not task.cancelling()
                    and task.cancel()
                ):
                    return

    async def _open(self, label: str) -> None:
        options = {"id": label, **self._scenario.sessions[label]}
        if "tools" in options:
            raise TypeError("A scenario's sessions share its tools. Hide one with `enabled`.")
        session = self._runtime.session(**options)
        await session.start()
        userdata = options.get("userdata", self._log.options.get("userdata"))
        conversation: tuple[Any, ...] = options.get("tenant"), options["id"]
        if options["id"] is None:
            conversation += (len(self._opened),)
        opening = Opening(conversation, userdata, options)
        self.sessions[label] = WatchedSession(session, opening, self._log)
        self._opened.append(self.sessions[label])

    async def _come_back(self) -> None:
        """Give each conversation whose session has closed a next one, to take what is left."""
        for label, session in list(self.sessions.items()):
            if session.opening.closing is not NEVER and session.id is not None:
                with suppress(ClosedError):
                    await self._open(label)
                    self.sessions[label].take_updates()

    async def _shut_down(self, timeout: float | None) -> None:
        request = ask(self._log, "close", None, timeout)
        for session in self._opened:
            session.opening.closing = min(session.opening.closing, request.at)
        await self._runtime.aclose(timeout)
        request.done = self._log.now()

    async def _outlast(self, busy: Callable[[], bool]) -> None:
        with suppress(TimeoutError):
            while busy():
                self._progress.clear()
                async with asyncio.timeout(self._patience):
                    await self._progress.wait()

    async def _sweep(self) -> None:
        """After the close: collect the last results, and look for what is left."""
        log = self._log
        abandoned = any(call.ended > call.finished for call in log.calls)
        forced = any(r.kind == "close" and r.detail is not None for r in log.requests[:-1])
        if (tasks := _runtime_tasks()) and (abandoned or forced):
            await asyncio.wait(tasks, timeout=self._patience)
        if (tasks := _runtime_tasks()) and not any(call.ended is NEVER for call in log.calls):
            log.faults.append((7, f"Tasks outlive the runtime: {tasks}"))
        if callers := [task for task in self._tasks if not task.done()]:
            for task in (await asyncio.wait(callers, timeout=self._patience))[1]:
                log.faults.append((1, f"{self._tasks[task]!r} never returned."))
        for session in self._opened:
            session.take_updates()

    def _compare_in_flight(self) -> None:
        going = [call for call in self._log.calls if call.finished is NEVER]
        for session in self.sessions.values():
            if session.opening.closing is NEVER:
                conversation = session.opening.conversation
                own = [call.id for call in going if call.opening.conversation == conversation]
                if (shown := [call.call_id for call in session.in_flight()]) != own:
                    fault = f"{conversation[1]!r} has {own} in flight, but is shown {shown}."
                    self._log.faults.append((6, fault))

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context:
            self._log.faults.append((1, f"{context['message']}: {context.get('exception')!r}"))
        loop.default_exception_handler(context)


def _runtime_tasks() -> list[asyncio.Task[Any]]:
    """Leaves out the host's tasks, and those that a body started and left behind."""
    return [task for task in asyncio.all_tasks() if _module(task.get_coro()).startswith("toolrt._")]


def _module(coroutine: Coroutine[Any, Any, Any] | Any) -> str:
    frame = getattr(coroutine, "cr_frame", None)
    return "" if frame is None else str(frame.f_globals.get("__name__"))
