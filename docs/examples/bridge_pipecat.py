"""A Pipecat bot whose tools run in toolrt.

Call `converse` with the bot's LLM service, its context and a worker for its pipeline.
"""

from pipecat.frames.frames import LLMRunFrame
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.services.llm_service import LLMService
from pipecat.workers.runner import WorkerRunner

from toolrt import Runtime, ToolResult, tool
from toolrt.bridges.pipecat import attach


@tool(on_duplicate="reject")
async def book(flight: str) -> str:
    """Book a seat on a flight."""
    return f"Booked {flight}."


async def converse(
    runtime: Runtime, caller: str, llm: LLMService, context: LLMContext, worker: PipelineWorker
) -> list[ToolResult]:
    """Serve one caller until the pipeline ends. Gives the results that the model never got."""
    async with runtime.session(caller) as session:
        attach(session, llm, context)
        runner = WorkerRunner(handle_sigint=False)
        await runner.add_workers(worker)
        await worker.queue_frame(LLMRunFrame())
        await runner.run()
    return session.take_updates()
