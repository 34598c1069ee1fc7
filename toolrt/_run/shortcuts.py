"""Quicker ways to start a call's task, and to see a short one end. None changes any result."""

import asyncio
import inspect
import sys
import types
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from typing import Any, TypeAlias

from toolrt import _log
from toolrt._call import Call

# Tests set these to False and () to switch the shortcuts off.
DIRECT = True
EAGER = sys.version_info >= (3, 14)
SHORT_BODY_STEPS: tuple[int, ...] = (1, 2)

_Body: TypeAlias = Coroutine[Any, Any, None]
# Takes the coroutine, the task's name and context, and whether its first step may come at once.
Spawn: TypeAlias = Callable[[_Body, str, Context | None, bool], asyncio.Task[None]]


def spawner(group: asyncio.TaskGroup, member: asyncio.Task[None]) -> Spawn:
    """Give the quickest way to add a task to a group, while its loop has no task factory."""
    loop, create_task = member.get_loop(), group.create_task
    new_task: Callable[..., asyncio.Task[None]] = asyncio.Task
    parameters = inspect.signature(loop.create_task).parameters
    can_be_eager = EAGER and ("eager_start" in parameters or "kwargs" in parameters)

    def plainly(body: _Body, name: str, context: Context | None, eager: bool) -> asyncio.Task[None]:
        options: Any = {"eager_start": True} if eager and can_be_eager else {}
        return create_task(body, name=name, context=context, **options)

    # A loop with a `create_task` of its own has to see every task.
    is_stock = type(loop).create_task is asyncio.BaseEventLoop.create_task
    if not (DIRECT and is_stock and _is_held_as_expected(group, member)):
        return plainly
    members, on_done = group._tasks, group._on_task_done

    def directly(
        body: _Body, name: str, context: Context | None, eager: bool
    ) -> asyncio.Task[None]:
        """Do what `create_task` does, less three calls."""
        if eager and can_be_eager:
            task = new_task(body, loop=loop, name=name, context=context, eager_start=True)
            if task.done():  # The group has nothing to wait for, and the loop is spared a callback.
                return task
        else:
            task = new_task(body, loop=loop, name=name, context=context)
        members.add(task)
        task.add_done_callback(on_done)
        return task

    return directly


def _is_held_as_expected(group: asyncio.TaskGroup, member: asyncio.Task[None]) -> bool:
    """Check that two private names are how the group keeps track of a task."""
    on_done = getattr(group, "_on_task_done", None)
    if member in getattr(group, "_tasks", ()) and on_done and member.remove_done_callback(on_done):
        member.add_done_callback(on_done)
        return True
    _log.error("asyncio.TaskGroup has changed, so calls start more slowly. Upgrade toolrt.")
    return False


@types.coroutine
def tick() -> Generator[None, None, None]:
    """Go to the back of the loop's queue, as `asyncio.sleep(0)` does with one frame more."""
    yield


@types.coroutine
def queue_behind(call: Call) -> Generator[None, None, None]:
    """Tick, twice at most, while a call has no reply and its task is in the loop's queue.

    A short body ends in those steps, and this sees it a turn of the loop before a future would.
    """
    for _ in SHORT_BODY_STEPS:
        # `_fut_waiter` is private, so it is only a hint: without it, the caller waits as usual.
        if call.reply is not None or getattr(call.task, "_fut_waiter", "unknown") is not None:
            return
        yield
