"""Pipecat's function calling, in a pipeline of an LLM service with no model and a sink."""

import asyncio
from contextlib import asynccontextmanager

from loguru import logger
from pipecat.frames.frames import FunctionCallFromLLM, FunctionCallResultFrame, LLMContextFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.llm_service import FunctionCallParams, LLMService
from pipecat.workers.runner import WorkerRunner
from pydantic_core import from_json

from benchmarks.peers import Driver
from benchmarks.work import NAME

logger.disable("pipecat")  # It logs every call at the debug level, which is on by default.


class _Service(LLMService):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        await self.push_frame(frame, direction)


class _Sink(FrameProcessor):
    def __init__(self):
        super().__init__(enable_direct_mode=True)
        self.frames = asyncio.Queue()

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, LLMContextFrame | FunctionCallResultFrame):
            self.frames.put_nowait(frame)
        else:
            await self.push_frame(frame, direction)


@asynccontextmanager
async def _drive(service, context):
    sink = _Sink()
    worker = PipelineWorker(Pipeline([service, sink]), enable_rtvi=False, idle_timeout_secs=None)
    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)

    async def dispatch(arguments, call_id):
        call = FunctionCallFromLLM(NAME, call_id, from_json(arguments), context)
        await service.run_function_calls([call])
        return (await sink.frames.get()).result["output"]

    running = asyncio.create_task(runner.run())
    try:
        await worker.queue_frame(LLMContextFrame(context))  # Registers the context's tools.
        await sink.frames.get()
        yield Driver(dispatch)
    finally:
        await worker.stop_when_done()
        await running


def native(body):
    async def forecast(params: FunctionCallParams, city: str, days: int, metric: bool):
        """Forecast the weather."""
        await params.result_callback({"output": await body(city, days, metric)})

    return _drive(_Service(), LLMContext(tools=[forecast]))


def bridged(session):
    from toolrt.bridges.pipecat import attach

    service, context = _Service(), LLMContext()
    attach(session, service, context)
    return _drive(service, context)
