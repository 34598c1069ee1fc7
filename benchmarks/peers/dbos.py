"""A bare DBOS workflow. With no step in it, that is the least that DBOS can record."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing

from dbos import DBOS, SetWorkflowID
from pydantic_core import from_json

from benchmarks.peers import Recorder


@asynccontextmanager
async def workflow(body, kind, address, lease=None):
    if kind == "sqlite":
        address += ".dbos"
        with closing(sqlite3.connect(address)) as db:  # DBOS would keep the slower journal.
            db.execute("PRAGMA journal_mode = WAL")
        address = f"sqlite:///{address}"
    config = {"name": "bench", "system_database_url": address, "application_version": "1"}
    DBOS(config={**config, "log_level": "ERROR", "enable_otlp": False})

    @DBOS.workflow(name="plain")
    def plain(arguments):
        return body(**from_json(arguments))

    @DBOS.workflow(name="awaited")
    async def awaited(arguments):
        return body(**from_json(arguments))

    def blocking(arguments, call_id):
        with SetWorkflowID(call_id):
            return plain(arguments)

    async def dispatch(arguments, call_id):
        with SetWorkflowID(call_id):
            return await awaited(arguments)

    async def recorded():
        options = {"status": "SUCCESS", "load_input": False, "load_output": False}
        return len(await DBOS.list_workflows_async(**options))

    DBOS.launch()
    try:
        yield Recorder(recorded, dispatch, blocking)
    finally:
        DBOS.destroy(destroy_registry=True)
        # DBOS made its own pool the loop's default, and has now shut it down.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
