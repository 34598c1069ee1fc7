"""Calls that survive a crash, in a PostgreSQL database that many machines share."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from toolrt._durable.coordinator import StoreCoordinator
from toolrt._durable.store import (
    FENCES,
    FORMAT,
    PAGE,
    PAGE_BYTES,
    QUIET,
    SWEEP,
    Answer,
    Batch,
    FullError,
    Store,
    UnfitError,
    check_format,
    check_password,
    missing,
)
from toolrt._extras import requires_extra

with requires_extra("postgres"):
    import asyncpg  # type: ignore[import-untyped]

__all__ = ["PostgresCoordinator"]

_LOCKS = 64  # A row that does not exist cannot be locked, so each key has one of these.
_TAKEN = asyncpg.DuplicateTableError, asyncpg.DuplicateObjectError, asyncpg.UniqueViolationError
_UNFIT = (
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.InvalidSchemaNameError,
    asyncpg.SyntaxOrAccessError,
    asyncpg.ClientConfigurationError,
)

# A batch is one statement that commits before it answers. So a worker that is paused holds no lock,
# even if it leaves a large answer unread.
_SCHEMA = f"""
CREATE TABLE @_rows (
    key text COLLATE "C" PRIMARY KEY, version text NOT NULL, expiry float8, value text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX @_expiries ON @_rows (expiry) WHERE expiry IS NOT NULL;
COMMENT ON TABLE @_rows IS 'toolrt format {FORMAT}';
CREATE SEQUENCE @_fences INCREMENT {FENCES} OWNED BY @_rows.key;
SELECT setval('@_fences', (extract(epoch FROM now()) * 1e6)::bigint);

CREATE OR REPLACE PROCEDURE @_commit(
    new_version text, check_groups int[], check_keys text[], check_versions text[],
    groups int[], keys text[], new_values text[], expiries float8[],
    wakes text[], lows text[], highs text[], sweep boolean, fenced boolean,
    INOUT clock float8 = NULL, INOUT changed text[] = NULL, INOUT scanned text[] = NULL,
    INOUT fence bigint = NULL, INOUT soonest float8 = NULL
) LANGUAGE plpgsql AS $$
DECLARE
    failed int[];
BEGIN
    IF cardinality(keys) > 0 OR fenced THEN
        PERFORM pg_advisory_xact_lock(hashtext('@'), bucket) FROM (
            SELECT DISTINCT hashtext(k) & {_LOCKS - 1} AS bucket
            FROM unnest(check_keys || keys) k ORDER BY 1
        ) buckets;
    END IF;
    SELECT coalesce(array_agg(c.grp), '{{}}'),
        array_agg(ARRAY[c.key, coalesce(r.version, ''), coalesce(r.value, '')])
    INTO failed, changed
    FROM unnest(check_groups, check_keys, check_versions) c (grp, key, version)
    LEFT JOIN @_rows r ON r.key = c.key WHERE coalesce(r.version, '') <> c.version;
    clock := extract(epoch FROM clock_timestamp());

    IF cardinality(keys) > 0 AND 0 <> ALL (failed) THEN
        WITH passed AS (
            SELECT * FROM unnest(groups, keys, new_values, expiries) w (grp, key, value, expiry)
            WHERE grp <> ALL (failed)
        ), deleted AS (
            DELETE FROM @_rows WHERE key = ANY (ARRAY(SELECT key FROM passed WHERE value IS NULL))
        )
        INSERT INTO @_rows SELECT key, new_version, expiry, value FROM passed
        WHERE value IS NOT NULL ON CONFLICT (key) DO UPDATE
        SET version = excluded.version, expiry = excluded.expiry, value = excluded.value;
    END IF;
    IF cardinality(wakes) > 0 THEN
        PERFORM pg_notify('@_wake', message) FROM unnest(wakes) message;
    END IF;
    IF cardinality(lows) > 0 THEN
        SELECT array_agg(ARRAY[s.number::text, r.key, r.value] ORDER BY r.key) INTO scanned
        FROM unnest(lows, highs) WITH ORDINALITY s (low, high, number), LATERAL (
            SELECT key, value, sum(octet_length(value)) OVER (ORDER BY key ROWS UNBOUNDED PRECEDING)
            FROM @_rows WHERE key > s.low AND key < s.high ORDER BY key LIMIT {PAGE}
        ) r WHERE r.sum - octet_length(r.value) < {PAGE_BYTES};
    END IF;
    IF sweep THEN
        DELETE FROM @_rows WHERE key = ANY (ARRAY(
            SELECT key FROM @_rows WHERE expiry <= clock
            ORDER BY expiry LIMIT {SWEEP} FOR UPDATE SKIP LOCKED
        ));
        SELECT min(expiry) INTO soonest FROM @_rows;
    END IF;
    IF fenced THEN
        fence := nextval('@_fences');
    END IF;
    COMMIT;
END $$
"""
# Each statement of the procedure has to see what was committed while it waited for its locks. And
# the table's size swings too widely for its statistics, so the planner is left only the indexes.
_SESSION = """
SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off;
SET enable_mergejoin = off; SET jit = off; SET plan_cache_mode = force_generic_plan;
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off'
"""


class PostgresCoordinator(StoreCoordinator):
    """Records calls in PostgreSQL, so that results and duplicate policies outlive a crash.

    Pass it as `Runtime(coordinator=...)`. Each runtime needs one of its own.

    Args:
        url: Such as `postgresql://user:password@localhost/app`.
        prefix: Begins the name of all that it creates. Workers with the same prefix work together.
        lease: Seconds after which a worker that has gone silent is taken for dead.
        timeout: Seconds that PostgreSQL may keep a call waiting, before it is `overloaded`.
    """

    def __init__(
        self, url: str, *, prefix: str = "toolrt", lease: float = 10.0, timeout: float = 1.5
    ) -> None:
        if not isinstance(url, str) or not url.lower().startswith(("postgresql://", "postgres://")):
            raise ValueError("url must begin with postgresql:// or postgres://")
        check_password(url)
        if not isinstance(prefix, str) or not re.fullmatch(r"[a-z_][a-z0-9_]{0,49}", prefix):
            raise ValueError(
                f"prefix must be up to 50 of a-z, 0-9 and _, with no digit first, not {prefix!r}"
            )
        super().__init__(_Postgres(url, prefix), lease, timeout)


class _Postgres(Store):
    kind = "PostgreSQL"

    def __init__(self, url: str, prefix: str) -> None:
        self._url = url
        self._prefix = prefix
        self._timeout = 0.0
        self._connection: Any = None
        parameters = ", ".join(f"${number}" for number in range(1, 14))
        self._query = f"CALL {prefix}_commit({parameters})"

    async def open(self, timeout: float) -> None:
        self._timeout = timeout
        await self.close()
        try:
            async with asyncio.timeout(2 * timeout):
                self._connection = await self._connect()
                await self._prepare(self._connection)
        except _UNFIT as error:
            raise UnfitError(f"PostgreSQL cannot be used as a toolrt store: {error}") from error

    async def commit(self, batch: Batch) -> Answer:
        try:
            now, changed, scanned, fence, next_expiry = await self._connection.fetchrow(
                self._query,
                batch.version,
                *_columns(batch.checks, 3),
                *_columns(batch.writes, 4),
                batch.wakes,
                *_columns(batch.scans, 2),
                batch.sweep,
                batch.fenced,
            )
        except asyncpg.DiskFullError as error:
            raise FullError(f"PostgreSQL: {error}") from error
        except BaseException:
            self._connection.terminate()
            raise
        pages: list[list[tuple[str, str]]] = [[] for _ in batch.scans]
        for number, key, value in scanned or ():
            pages[int(number) - 1].append((key, value))
        found = {key: (version, value) for key, version, value in changed or ()}
        return Answer(now, found, pages, fence or 0, next_expiry)

    async def listen(self, hear: Callable[[str | None], None], busy: Callable[[], bool]) -> None:
        async with asyncio.timeout(2 * self._timeout):
            connection = await self._connect()
        try:
            closed = asyncio.Event()
            connection.add_termination_listener(lambda _: closed.set())
            async with asyncio.timeout(2 * self._timeout):
                await connection.add_listener(f"{self._prefix}_wake", lambda *sent: hear(sent[3]))
            hear(None)
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(QUIET):
                        await closed.wait()
                await connection.execute("SELECT", timeout=2 * self._timeout)
        finally:
            connection.terminate()

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.terminate()

    async def _connect(self) -> Any:
        return await asyncpg.connect(self._url, server_settings={"application_name": "toolrt"})

    async def _prepare(self, connection: Any) -> None:
        table = f"{self._prefix}_rows"
        # Else each request that is given up on would keep one of the server's connections waiting.
        milliseconds = int(min(2 * self._timeout, 3600) * 1000)
        await connection.execute(f"SET lock_timeout = {milliseconds}; {_SESSION}")
        if await connection.fetchval("SELECT to_regclass($1)", table) is None:
            if not self.may_create:
                raise missing(f"with the prefix {self._prefix} in this database")
            # It is one transaction, which fails whole if another worker has just done the same.
            with suppress(*_TAKEN):
                await connection.execute(_SCHEMA.replace("@", self._prefix))
        comment = await connection.fetchval(
            "SELECT obj_description(to_regclass($1), 'pg_class')", table
        )
        if not (comment or "").startswith("toolrt format "):
            raise UnfitError(f"Another program uses the name {table}. Choose another prefix.")
        check_format(f"The table {table}", comment.removeprefix("toolrt format "))


def _columns(rows: list[Any], count: int) -> list[Any]:
    return list(zip(*rows, strict=True)) or [()] * count
