"""Duplicate policies, `remember`, redelivery and `cancel` across processes, on Redis.

    coordinator ─▶ party (one call) ─▶ ledger (its id) and lane (its key) ─▶ shard ─▶ sync.lua

A record in Redis lists the calls in flight. Each worker writes only its own entries, under its
own lease, and acts on what it reads back. So a lost wake-up only delays, and never misleads.
"""

from toolrt._extras import requires_extra

with requires_extra("redis"):
    from toolrt.redis._coordinator import RedisCoordinator

__all__ = ["RedisCoordinator"]
