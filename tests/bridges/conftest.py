import os
import warnings
from contextlib import AsyncExitStack, suppress

import pytest
import structlog

# Set before any framework is imported, so that none of them tries the network.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    HF_HUB_OFFLINE="1",
)

with warnings.catch_warnings():  # Pipecat imports it, and Python 3.11 and 3.12 warn about that.
    warnings.simplefilter("ignore", DeprecationWarning)
    with suppress(ModuleNotFoundError):
        import audioop  # noqa: F401


@pytest.fixture(autouse=True)
def plain_logging():
    """`capture_logs` leaves structlog configured, which would hide later tests' logs."""
    yield
    structlog.reset_defaults()


@pytest.fixture
async def serve(start, host_type):
    """Puts tools in a new session, and gives a framework that runs on them."""
    async with AsyncExitStack() as stack:

        async def serve(*tools, userdata=None, **options):
            runtime = await start(*tools, userdata=userdata)
            session = await stack.enter_async_context(runtime.session("conversation"))
            host = host_type(session, **options)
            await host.open()
            stack.push_async_callback(host.close)
            stack.push_async_callback(session.aclose, timeout=0)  # A failed test leaves bodies.
            return host

        yield serve
