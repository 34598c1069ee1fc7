"""The idempotency utility of Powertools for AWS Lambda, on Redis. It takes only plain functions."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from aws_lambda_powertools.utilities.idempotency import IdempotencyConfig, idempotent_function
from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer
from pydantic_core import from_json
from redis import Redis

from benchmarks.peers import Recorder


@asynccontextmanager
async def idempotent(body, kind, address, lease=10):
    # Without a deadline from Lambda, it warns on every call.
    context = SimpleNamespace(get_remaining_time_in_millis=lambda: int(lease * 1000))
    config = IdempotencyConfig(lambda_context=context)
    with Redis.from_url(address, decode_responses=True, max_connections=1000) as client:

        @idempotent_function(
            data_keyword_argument="args",
            persistence_store=CachePersistenceLayer(client=client),
            config=config,
            key_prefix="powertools",
        )
        def forecast(args):
            return body(**args)

        def blocking(arguments, call_id):
            return forecast(args=from_json(arguments))

        async def recorded():
            keys = set(client.scan_iter("powertools*", count=10_000))
            return sum("COMPLETED" in value for value in client.mget(keys)) if keys else 0

        yield Recorder(recorded, blocking=blocking)
