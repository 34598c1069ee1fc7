"""The least that an engine must do: with a task for each call, and with none."""

import asyncio
from contextlib import asynccontextmanager

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from benchmarks.peers import Driver


class Arguments(TypedDict):
    city: str
    days: int
    metric: bool


validate = TypeAdapter(Arguments).validator.validate_json


@asynccontextmanager
async def spawn(body):
    async def dispatch(arguments, call_id):
        return await asyncio.create_task(body(**validate(arguments)))

    yield Driver(dispatch)


@asynccontextmanager
async def inline(body):
    yield Driver(lambda arguments, call_id: body(**validate(arguments)))
