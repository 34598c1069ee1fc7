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
        "asked", "document", "is_checked", "is_woken", "key", "losses", "step", "text", "users",
        "version", "watchers", "writer",
    )  # fmt: skip

    def __init__(self, key: str) -> None:
        self.key = key
        self.version = self.text = ""
        self.document: Document | None = None  # Parsed on demand, and ahead of `text` in a draft.
        self.users = 0
        self.watchers: dict[Job, None] = {}  # They take a step when it changes.
        self.asked: str | None = None  # The version of the last batch that checked it.
        self.is_woken = False  # Another worker has asked for it to be read again.
        self.losses = 0  # Failed checks in a row.
        # These hold for one draft.
        self.step = 0  # The last that used it.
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
        self, cache: dict[str, Row], version: str, answered: str, now: float, is_full: bool
    ) -> None:
        """`version` is this batch's, and `answered` that of the last one, if it had an answer."""
        self.worker = version.partition(".")[0]
        self.now = now
        self.is_full = is_full
        self.batch = Batch(version)
        self.steps: list[tuple[Job, int, list[Effect]]] = []
        self.size = 0  # Of the results in it.
        self.fences = 0
        self._cache = cache
        self._answered = answered
        self._rows: list[Row] = []
        self._sealed: list[tuple[Row, str | None]] = []
        self._leaders = [0]  # Of each step's group. Group 0 is the lease's.
        self._void: set[int] = set()  # Steps that raised, and then the groups that failed.
        self._step = 0
        self._effects: list[Effect] = []
        self._must_send = self._has_read = False

    # For a step

    def read(self, key: str, watch: bool = False) -> Document:
        row = self.job.rows.get(key)
        if row is None or row.step != self._step:
            row = self._use(key, row)
        row.is_checked = self._has_read = True
        if watch:
            row.watchers[self.job] = None
        if row.document is None:
            row.document = rows.load(row.text) if row.text else {}
        return row.document

    def save(self, key: str) -> None:
        """Have a row written that this step has read and edited. An empty one is deleted."""
        self.job.rows[key].writer = self.job
        self._must_send = True

    def put(self, key: str, document: Document) -> None:
        """Write a row whatever it holds."""
        self._use(key, self.job.rows.get(key)).document = document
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
        self.job, self._effects = job, []
        self._must_send = self._has_read = False
        self._step = number = len(self._leaders)
        self._leaders.append(number)
        try:
            job.step(self)
        except Exception:
            self._void.add(number)
            raise
        if not (self._must_send or (self._has_read and not self._is_up_to_date(job))):
            number = 0
        job.is_retry = False
        self.steps.append((job, number, self._effects))

    def seal(self) -> None:
        """Put the steps' checks and writes in the batch."""
        checks, writes, leaders = self.batch.checks, self.batch.writes, self._leaders
        self._void = {self._group(step) for step in self._void}
        for row in self._rows:
            group = row.step if leaders[row.step] == row.step else self._group(row.step)
            if group in self._void:
                continue
            if row.is_checked:
                # A worker that always wins a row would starve the rest, so it yields when woken.
                version = _NO_VERSION if row.is_woken and not row.losses else row.version
                checks.append((group, row.key, version))
                row.is_woken, row.asked = False, self.batch.version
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
        changed = answer.changed
        watchers: list[Job] = []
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
                for job in row.watchers:
                    if job is not row.writer:
                        watchers.append(job)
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

    def _use(self, key: str, row: Row | None) -> Row:
        """Put a row in this step's group. It is None if the job has not used it before."""
        if row is None:
            if (row := self._cache.get(key)) is None:
                row = self._cache[key] = Row(key)
            self.job.rows[key] = row
            row.users += 1
        if row.step:
            first, second = sorted((self._group(row.step), self._group(self._step)))
            self._leaders[second] = first
        else:
            self._rows.append(row)
        row.step = self._step
        return row

    def _is_up_to_date(self, job: Job) -> bool:
        """Whether the answer to the job's last step has told all that this one read."""
        return job.is_retry and all(
            row.asked == self._answered and not row.is_woken and row.writer is None
            for row in job.rows.values()
            if row.step == self._step
        )

    def _group(self, step: int) -> int:
        leaders = self._leaders
        while leaders[step] != step:
            leaders[step] = leaders[leaders[step]]
            step = leaders[step]
        return step
