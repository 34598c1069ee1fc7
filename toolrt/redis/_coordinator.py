"""The public class: its options, its lifetime, and which record each call belongs in."""

import asyncio
import itertools
import math
import re
from collections.abc import Callable

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from toolrt.coordination import Claim, Key, Spawn
from toolrt.redis._cycles import Cycles
from toolrt.redis._format import digest
from toolrt.redis._lane import Lane
from toolrt.redis._ledger import Ledger
from toolrt.redis._link import Link
from toolrt.redis._members import Canceller, Party
from toolrt.redis._record import CHECK_EVERY
from toolrt.redis._shard import Shard

# Part of the stored format: every worker must place a record under the same hash tag.
CLUSTER_SHARDS = 64


class RedisCoordinator:
    """Makes duplicate policies, `remember`, redelivery and `cancel` hold across processes.

    Pass it as `Runtime(coordinator=...)`. Each runtime needs one of its own.

    Args:
        redis: A URL such as `redis://localhost:6379/0`, or a client from `redis.asyncio`, which
            stays yours to close. For Redis Cluster, pass a `RedisCluster`.
        prefix: Begins every key and channel. Workers with the same prefix work together.
        lease: Seconds within which a dead worker's keys are free again.
        timeout: Seconds that Redis may keep a call waiting, before it is `overloaded`.
    """

    _link: Link

    def __init__(
        self,
        redis: str | Redis | RedisCluster,
        *,
        prefix: str = "toolrt",
        lease: float = 10.0,
        timeout: float = 1.5,
    ) -> None:
        if isinstance(redis, str):
            parse_url(redis)
        elif not isinstance(redis, Redis | RedisCluster):
            raise TypeError(
                "redis must be a URL, or a Redis or RedisCluster from redis.asyncio, "
                f"not {type(redis).__module__}.{type(redis).__qualname__}"
            )
        if not isinstance(prefix, str) or not re.fullmatch(r"[!-z|~]+", prefix):
            raise ValueError(f"prefix must be ASCII without spaces or braces, not {prefix!r}")
        for option, seconds in ("lease", lease), ("timeout", timeout):
            if isinstance(seconds, bool) or not isinstance(seconds, int | float):
                raise TypeError(f"{option} must be a number of seconds, not {seconds!r}")
            if not 0.01 <= seconds < math.inf:
                raise ValueError(f"{option} must be finite and at least 0.01, not {seconds!r}")
        self._redis = redis
        self._prefix = prefix
        self._lease = lease
        self._timeout = timeout
        self._serials = itertools.count(1)
        self._shards: list[Shard] = []
        self._own_client: Redis | None = None
        self._cancellers: set[Canceller] = set()
        self._cycles = Cycles()
        self._checker: asyncio.TimerHandle | None = None  # Set while there may be records.
        self._listener: asyncio.Task[None] | None = None

    async def start(self, spawn: Spawn) -> None:
        """Begin to connect. It does not wait for Redis, so tools that need none can run."""
        if self._shards:
            raise RuntimeError("This RedisCoordinator is in use. Give each runtime its own.")
        client = self._redis
        if isinstance(client, str):  # The shards do their own timing out and trying again.
            client = self._own_client = Redis.from_url(
                client, retry=Retry(NoBackoff(), 0), socket_timeout=None
            )
        # Not before now, so that workers forked from one process get different ids.
        link = self._link = Link(client, self._prefix)
        tags = range(CLUSTER_SHARDS if isinstance(client, RedisCluster) else 1)
        self._shards = [Shard(link, self._prefix, tag, self._lease, self._timeout) for tag in tags]
        for shard in self._shards:
            spawn("toolrt redis", shard.pump)
        spawn("toolrt redis listener", self._listen)

    async def aclose(self) -> None:
        self._link.closing = True
        try:
            for canceller in list(self._cancellers):
                canceller.abandon()
            while self._listener is not None:  # On Python 3.11, `wait_for` can swallow a cancel.
                self._listener.cancel()
                await asyncio.wait([self._listener], timeout=self._timeout)
            for shard in self._shards:
                await shard.flush()
        finally:
            for shard in self._shards:
                shard.close()
            self._shards = []
            if self._checker is not None:
                self._checker.cancel()
                self._checker = None
            client, self._own_client = self._own_client, None
            await self._link.hang_up()
            if client is not None:
                await client.aclose()

    def claim(self, claim: Claim) -> Callable[[], None]:
        conversation = digest(claim.tenant, claim.session_id)
        party = Party(
            claim, next(self._serials), conversation, self._ledger(conversation, claim.call_id)
        )
        party.ledger.arrive(party)
        if (key := claim.key or claim.memo) is not None:
            lane = self._lane(key, conversation)
            if claim.memo is not None:
                party.memo = f"{lane.shard.prefix}memo:{digest(claim.memo)}"
            lane.arrive(party)
        return party.changed

    async def cancel(self, tenant: str | None, session_id: str | None, call_id: str) -> bool:
        ledger = self._ledger(digest(tenant, session_id), call_id)
        canceller = Canceller(call_id, next(self._serials), ledger)
        ledger.arrive(canceller)
        self._cancellers.add(canceller)
        try:
            await canceller.answered.wait()
        finally:
            self._cancellers.discard(canceller)
        if canceller.error is not None:
            raise canceller.error
        return canceller.stopped

    def _lane(self, key: Key, conversation: str) -> Lane:
        name = digest(key)
        # With its ledger if it can be, so that one request takes both.
        shard = self._shard(conversation if len(key[0]) == 2 else name)
        return shard.record(Lane, f"key:{name}")

    def _ledger(self, conversation: str, call_id: str) -> Ledger:
        self._check_later()
        return self._shard(conversation).record(Ledger, f"id:{digest(conversation, call_id)}")

    def _shard(self, name: str) -> Shard:
        return self._shards[int(name[:4], 16) % len(self._shards)]

    def _check_later(self) -> None:
        if self._checker is None:
            loop = asyncio.get_running_loop()
            self._checker = loop.call_later(self._lease * CHECK_EVERY, self._check)

    def _check(self) -> None:
        self._checker = None
        if any(shard.records for shard in self._shards):
            self._check_later()
        for shard in self._shards:
            shard.check()
        self._cycles.search([record for shard in self._shards for record in shard.records.values()])

    async def _listen(self) -> None:
        self._listener = asyncio.current_task()
        try:
            await self._link.listen(self._wake)
        finally:
            self._listener = None

    def _wake(self, key: str | None) -> None:
        for shard in self._shards:
            if key is None:
                for record in list(shard.records.values()):
                    record.touch()
            elif key in shard.records:
                shard.records[key].touch()
