"""What a body knows about its call, and what it can do to it."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from toolrt import _log
from toolrt._call import RUNNING, Call
from toolrt._errors import Cancelled
from toolrt._results.lazy import is_lazy, settle
from toolrt._run.outcomes import about

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    from toolrt._session.session import Session

UserData = TypeVar("UserData", default=Any, covariant=True)


class RunContext(Generic[UserData]):
    """Passed to `execute`, to middleware, and to any parameter annotated with it."""

    __slots__ = ("_call",)

    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def userdata(self) -> UserData:
        """The `userdata` of the session that made the call."""
        return self._call.opener.userdata  # type: ignore[no-any-return]

    @property
    def call_id(self) -> str:
        return self._call.id

    @property
    def name(self) -> str:
        """The tool's name."""
        return self._call.name

    @property
    def tool(self) -> Any:
        """The tool that was called."""
        return self._call.tool

    @property
    def session_id(self) -> str | None:
        return self._call.opener.conversation.key[1]

    @property
    def tenant(self) -> str | None:
        return self._call.opener.conversation.key[0]

    @property
    def session(self) -> Session[Any]:
        """The session that made the call, for nested calls."""
        return self._call.opener.session

    @property
    def fence(self) -> int | None:
        """With a coordinator, a number above that of any earlier call with this key. Else None."""
        claim = self._call.remote
        return None if claim is None else claim.fence

    @property
    def log(self) -> FilteringBoundLogger:
        """A structlog logger, bound to the call."""
        return _log.bound(**about(self._call))

    @property
    def cancel_requested(self) -> bool:
        """Whether the body has been asked to stop. A thread can poll it."""
        return self._call.stop is not None

    def commit(self) -> None:
        """Pass the point of no return: from here on the call is not CANCELLABLE.

        Safe from a thread.

        Raises:
            Cancelled: A cancel has been asked for. It is not delivered a second time.
        """
        call = self._call
        engine = call.opener.engine
        if engine.runner.on_loop():
            committed = engine.scheduler.commit(call)
            # From a child task, raising does not reach the body, so its cancel is still due.
            if not committed and call.scope and asyncio.current_task() is call.task:
                call.scope.absorb()
        else:  # Only on the loop can a commit not race a cancel.
            answer: concurrent.futures.Future[bool] = concurrent.futures.Future()
            self._soon(lambda: answer.set_result(engine.scheduler.commit(call)))
            committed = answer.result()
        if not committed:
            raise Cancelled

    def progress(
        self, message: str | None = None, *, done: float | None = None, total: float | None = None
    ) -> None:
        """Emit a `CallProgress` event, and nothing more. Safe from a thread."""
        call = self._call
        engine = call.opener.engine
        if not (engine.events.listeners or call.opener.listeners or call.listeners):
            return
        if engine.runner.on_loop():
            engine.events.progress(call, message, done, total)
        else:
            with suppress(RuntimeError):  # The loop has closed, so nobody is listening.
                self._soon(lambda: engine.events.progress(call, message, done, total))

    async def update(self, value: Any) -> None:
        """Tell the model how the work is going, and carry on in the background.

        The first update answers the caller with `running`; later ones, and the final result, go
        to `take_updates()`. In a session with `background=False` it is only progress.
        """
        call = self._call
        engine = call.opener.engine
        if is_lazy(value):
            value = await settle(value)
        if call.state is RUNNING and not call.concluded:
            update = engine.outcomes.returned(call, value)
            if call.opener.background and call.stop is None:
                engine.answer(call, engine.outcomes.running(call, update))
            self.progress(update.content)  # Second, so that a listener finds it in the background.
            engine.carry_out()
        await asyncio.sleep(0)

    def _soon(self, callback: Callable[[], object]) -> None:
        self._call.opener.engine.runner.loop.call_soon_threadsafe(callback)
