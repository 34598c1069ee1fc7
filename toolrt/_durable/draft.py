"""One batch while its steps are taken. Nothing here awaits.

A row that the worker has not read is assumed not to exist, which is usually so: a new call then
needs no read before its commit. Steps that share a row succeed or fail together, and apart from
the rest, so that one contested key holds up no other.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from toolrt._durable import rows
from toolrt._durable.rows import Document
from toolrt._durable.store import Answer, Batch

_NO_VERSION = "?"  # No row has it, so the check fails and the row is read.


class Job(ABC):
    """Something that a worker has to get done in the store."""

    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}  # Those that it has used, which stay cached for it.
        self.unanswered = 0  # Steps that may have been committed without its hearing so.
        self.stalls = 0
        self.is_retry = False
        self.is_finished = False

    @abstractmethod
    def step(self, draft: Draft) -> None:
        """Edit rows towards what should be. It must do no harm if it has been committed before."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """Its step or an effect has raised, or the link has closed."""

    def stall(self) -> None:  # noqa: B027
        """The store has kept it waiting for `stalls` steps of the timeout."""

    def lose(self, is_dead: bool) -> None:  # noqa: B027
        """The lease is about to run out, or else the worker has been taken for dead."""


class Row:
    """A row as this worker last knew it."""

    __slots__ = (
        "document", "heard", "is_checked", "is_woken", "key", "losses", "step", "text", "users",
        "version", "watchers", "writer",
    )  # fmt: skip

    def __init__(self, key: str) -> None:
        self.key = key
        self.version = self.text = ""
        self.document: Document | None = None  # Parsed on demand, and ahead of `text` in a draft.
        self.users = 0
        self.watchers: dict[Job, None] = {}  # They take a step when it changes.
        self.heard = -1  # The number of the last batch that checked it.
        self.is_woken = False  # Another worker has asked for it to be read again.
        self.losses = 0  # Failed checks in a row.
        # These hold for one draft.
        self.step = 0  # The first that used it.
        self.is_checked = False
        self.writer: Job | None = None  # The last to edit it.


Effect = tuple[Callable[..., object], tuple[Any, ...]]


class Draft:
    """What a step is given.

    Attributes:
        now: By the store's clock.
        is_full: The store is short of room, so it takes no new call and no large result.
        steps: Each job, its number and its effects. The number is 0 if it needs no commit.
    """

    answer: Answer  # For effects.
    job: Job  # Whose step it is.

    def __init__(
        self, cache: dict[str, Row], worker: str, number: int, now: float, is_full: bool
    ) -> None:
        self.worker = worker
        self.now = now
        self.is_full = is_full
        self.batch = Batch(f"{worker}.{number}")
        self.steps: list[tuple[Job, int, list[Effect]]] = []
        self.size = 0  # Of the results in it.
        self.fences = 0
        self._cache = cache
        self._number = number
        self._rows: list[Row] = []
        self._sealed: list[tuple[Row, str | None]] = []
        self._leaders = [0]  # Of each step's group. Group 0 is the lease's.
        self._void: set[int] = set()  # Steps that raised, and then the groups that failed.
        self._used: list[tuple[Row, bool]] = []  # By this step, and whether it was read.
        self._effects: list[Effect] = []
        self._must_send = False

    # For a step

    def read(self, key: str, watch: bool = False) -> Document:
        row = self._use(key, True)
        if watch:
            row.watchers[self.job] = None
        if row.document is None:
            row.document = rows.load(row.text)
        return row.document

    def save(self, key: str) -> None:
        """Have a row written that this step has read and edited. An empty one is deleted."""
        self.job.rows[key].writer = self.job
        self._must_send = True

    def put(self, key: str, document: Document) -> None:
        """Write a row whatever it holds."""
        self._use(key, False).document = document
        self.save(key)

    def wake(self, key: str) -> None:
        """Tell every worker to look at a row, or at the rows under a prefix."""
        self.batch.wakes.append(f"{self.worker} {key}")
        self._must_send = True

    def scan(self, prefix: str, after: str = "") -> int:
        """Ask for a page of rows. Gives its index in the answer."""
        self.batch.scans.append((after or prefix, f"{prefix}~"))
        self._must_send = True
        return len(self.batch.scans) - 1

    def send(self) -> None:
        """Have the step wait for the store's answer, even if it needs none."""
        self._must_send = True

    def sweep(self) -> None:
        self.batch.sweep = self._must_send = True

    def fence(self) -> int:
        """Ask for a fence. Gives what to add to the answer's."""
        self.batch.fenced = self._must_send = True
        self.fences += 1
        return self.fences - 1

    def then(self, effect: Callable[..., object], *arguments: Any) -> None:
        """Have something done once this step has been committed."""
        self._effects.append((effect, arguments))

    # For the link

    def take(self, job: Job) -> None:
        """Take a job's step. If that raises, the steps that share its rows have to be retaken."""
        self.job, self._used, self._effects, self._must_send = job, [], [], False
        number = len(self._leaders)
        try:
            job.step(self)
        except Exception:
            self._void.add(number)
            self._join(number)
            raise
        if self._must_send or not self._is_up_to_date(job):
            self._join(number)
        else:
            number = 0
        job.is_retry = False
        self.steps.append((job, number, self._effects))

    def seal(self) -> None:
        """Put the steps' checks and writes in the batch."""
        checks, writes = self.batch.checks, self.batch.writes
        self._void = {self._group(step) for step in self._void}
        for row in self._rows:
            group = self._group(row.step)
            if group in self._void:
                continue
            if row.is_checked:
                # A worker that always wins a row would starve the rest, so it yields when woken.
                version = _NO_VERSION if row.is_woken and not row.losses else row.version
                checks.append((group, row.key, version))
                row.is_woken = False
            if row.writer is not None:
                assert row.document is not None
                text, expiry, is_shared = rows.seal(row.document, self.now, self.worker)
                writes.append((group, row.key, text, expiry))
                self._sealed.append((row, text))
                if is_shared or row.losses > 1:
                    self.wake(row.key)

    def absorb(self, answer: Answer) -> list[Job]:
        """Bring the cache up to date, and give the jobs that watch what has changed."""
        self.answer = answer
        changed, watchers = answer.changed, []
        for row in self._rows:
            if row.is_checked and self._group(row.step) not in self._void:
                row.heard = self._number
        for row in self._rows:
            if row.key in changed:
                row.version, row.text = changed[row.key]
                row.document = None
                row.losses += 1
                self._void.add(self._group(row.step))
                watchers.extend(row.watchers)
            else:
                row.losses = 0
        for row, text in self._sealed:
            if not self._void or self.has_passed(row.step):
                row.version, row.text = (self.batch.version, text) if text else ("", "")
                watchers.extend([job for job in row.watchers if job is not row.writer])
                row.writer = None
        self.undo()
        return watchers

    def undo(self) -> None:
        """Drop the edits that were not committed."""
        for row in self._rows:
            if row.writer is not None or (self._void and not self.has_passed(row.step)):
                row.document = row.writer = None
            row.step, row.is_checked = 0, False
        self._rows = []

    def has_passed(self, step: int) -> bool:
        return not self._void or self._group(step) not in self._void

    def _use(self, key: str, is_read: bool) -> Row:
        row = self.job.rows.get(key)
        if row is None:
            row = self._cache.get(key)
            if row is None:
                row = self._cache[key] = Row(key)
            self.job.rows[key] = row
            row.users += 1
        self._used.append((row, is_read))
        return row

    def _is_up_to_date(self, job: Job) -> bool:
        """Whether the answer to the job's last step has told all that this one read."""
        return not self._used or (
            job.is_retry
            and all(
                row.heard == self._number - 1 and not row.is_woken and row.writer is None
                for row, _ in self._used
            )
        )

    def _join(self, step: int) -> None:
        self._leaders.append(step)
        for row, is_read in self._used:
            if is_read:
                row.is_checked = True
            if not row.step:
                row.step = step
                self._rows.append(row)
            elif row.step != step:
                first, second = sorted((self._group(row.step), self._group(step)))
                self._leaders[second] = first

    def _group(self, step: int) -> int:
        leaders = self._leaders
        while leaders[step] != step:
            leaders[step] = leaders[leaders[step]]
            step = leaders[step]
        return step
