"""The least that any engine with a task for each call must do."""

import asyncio
from contextlib import asynccontextmanager

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from benchmarks.peers import Driver


class Arguments(TypedDict):
    city: str
    days: int
    metric: bool


@asynccontextmanager
async def spawn(body):
    validate = TypeAdapter(Arguments).validator.validate_json

    async def dispatch(arguments, call_id):
        return await asyncio.create_task(body(**validate(arguments)))

    yield Driver(dispatch)
