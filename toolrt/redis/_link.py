"""One worker's traffic with Redis: the script going out, and wake-ups coming in."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Collection
from importlib.resources import files
from typing import Any

from redis.asyncio import Redis, RedisCluster
from redis.exceptions import NoScriptError

from toolrt import _log

_SCRIPT = files("toolrt.redis").joinpath("sync.lua").read_text(encoding="ascii")
_SHA = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
_RESUBSCRIBE_AFTER = 0.2


class Link:
    def __init__(self, client: Redis | RedisCluster, prefix: str) -> None:
        self.worker = os.urandom(8).hex()
        self.channels = f"{prefix}:wake:"  # Each worker's is this and its id.
        self.closing = False
        self._client: Any = client
        self._execute = self._on_connection if isinstance(client, Redis) else client.execute_command
        self._connection: Any = None
        self._failing: set[object] = set()

    async def sync(self, keys: Collection[str], request: str) -> Any:
        """Run sync.lua, and give its JSON."""
        arguments = str(len(keys)), *keys, request
        try:
            return await self._execute("EVALSHA", _SHA, *arguments)
        except NoScriptError:
            return await self._execute("EVAL", _SCRIPT, *arguments)

    def failed(self, shard: object, error: Exception) -> None:
        if not self._failing:
            _log.error("Redis failed, so calls that need it are refused", None, why=_why(error))
        self._failing.add(shard)

    def recovered(self, shard: object) -> None:
        if self._failing:
            self._failing.discard(shard)
            if not self._failing:
                _log.warning("Redis is back")

    async def hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            try:
                await connection.disconnect(nowait=True)
            finally:
                await self._client.connection_pool.release(connection)

    async def _on_connection(self, *words: str) -> Any:
        """Send ASCII words to a single server, which has one shard and so one request at a time.

        Through `execute_command`, the pool and the encoder cost more than all the rest of a call.
        """
        if self._connection is not None and self._connection.should_reconnect():
            await self.hang_up()
        if self._connection is None:
            self._connection = await self._client.connection_pool.get_connection()
        packed = "".join([f"${len(word)}\r\n{word}\r\n" for word in words])
        try:
            await self._connection.send_packed_command(f"*{len(words)}\r\n{packed}".encode("ascii"))
            return await self._connection.read_response()
        except NoScriptError:
            raise
        except BaseException:  # Even after an answer: a failover leaves us talking to a replica.
            await self.hang_up()
            raise

    async def listen(self, wake: Callable[[str | None], None]) -> None:
        """Pass on the key of each record that another worker has changed, until cancelled.

        Passes None on each subscription, because any record may have changed before it.
        """
        reported = False
        while not self.closing:
            try:
                async with self._client.pubsub() as subscription:
                    await subscription.subscribe(self.channels + self.worker)
                    while not self.closing:
                        message = await subscription.get_message(timeout=None)
                        if message is not None and message["type"] == "message":
                            key = message["data"]
                            wake(key if isinstance(key, str) else key.decode())
                        elif message is not None and message["type"] == "subscribe":
                            reported = False
                            wake(None)
            except Exception as error:
                if not reported:
                    reported = True
                    _log.warning("no subscription to Redis, so waits are slower", why=_why(error))
                await asyncio.sleep(_RESUBSCRIBE_AFTER)


def _why(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"  # The repr of redis-py's errors omits the message.
