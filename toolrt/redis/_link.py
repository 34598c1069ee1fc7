"""One worker's traffic with Redis: the script going out, and wake-ups coming in."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Collection
from importlib.resources import files
from typing import Any

from redis.asyncio import Redis, RedisCluster
from redis.exceptions import NoScriptError, ReadOnlyError

from toolrt import _log

_SCRIPT = files("toolrt.redis").joinpath("sync.lua").read_bytes()
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_RESUBSCRIBE_AFTER = 0.2


class Link:
    def __init__(self, client: Redis | RedisCluster, prefix: str) -> None:
        self.worker = os.urandom(8).hex()
        self.channels = f"{prefix}:wake:"  # Each worker's is this and its id.
        self.closing = False
        self._client: Any = client

    async def sync(self, keys: Collection[str], request: str) -> str | bytes:
        """Run sync.lua."""
        execute, arguments = self._client.execute_command, (len(keys), *keys, request)
        try:
            answer: str | bytes = await execute("EVALSHA", _SHA, *arguments)
        except NoScriptError:
            answer = await execute("EVAL", _SCRIPT, *arguments)
        except ReadOnlyError:
            if isinstance(self._client, Redis):  # After a failover, the name leads elsewhere.
                await self._client.connection_pool.disconnect(inuse_connections=False)
            raise
        return answer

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
                    _log.warning("no subscription to Redis, so waits are slower", why=repr(error))
                await asyncio.sleep(_RESUBSCRIBE_AFTER)
