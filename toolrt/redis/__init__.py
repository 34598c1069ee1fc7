"""Duplicate policies, `remember`, redelivery and `cancel` across processes, on Redis.

    coordinator ─▶ party (one call) ─▶ ledger (its id) and lane (its key) ─▶ shard ─▶ sync.lua

Ledgers and lanes are the two kinds of record. A record in Redis lists the calls in flight. Each
worker writes only its own entries, under its own lease, and acts on what it reads back. So a lost
wake-up only delays, and never misleads.

    _coordinator   the public class; puts each call in its records
    _members       a call, or a request to cancel, on its way through them
    _ledger        one id: redelivery and cancel
    _lane          one key: the duplicate policy and `remember`
    _record        what both kinds share: entries, and the lease
    _shard         gathers the records that have changed into one request
    _batch         that request, and its answer
    _link          the connections
    _format        what is stored
    _cycles        the search for deadlocks between workers
"""

from toolrt._extras import requires_extra

with requires_extra("redis"):
    from toolrt.redis._coordinator import RedisCoordinator

__all__ = ["RedisCoordinator"]
