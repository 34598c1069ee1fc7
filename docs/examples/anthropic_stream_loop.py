"""A streaming agent loop for Anthropic. Each tool starts while the model is still writing.

ANTHROPIC_API_KEY=... python anthropic_stream_loop.py MODEL "Are A1 and B2 in stock?"
"""

import asyncio
import sys

from anthropic import AsyncAnthropic

from toolrt import Runtime, Session, ToolFlag, tool
from toolrt.providers import StreamedTurn, anthropic

STOCK = {"A1": 3, "B2": 0}


@tool(flags=ToolFlag.CANCELLABLE, timeout=10)
async def count_stock(sku: str) -> int:
    """Count the units of a product that are in stock."""
    return STOCK.get(sku, 0)


async def streamed(client: AsyncAnthropic, session: Session, history: list, **request) -> None:
    """Go on until the model calls no more tools. Cancel it to barge in: the history stays valid."""
    for _ in range(10):
        async with (
            StreamedTurn(anthropic, session, history) as turn,
            client.messages.stream(
                messages=history, tools=anthropic.declare(session.tools), **request
            ) as events,
        ):
            async for event in events:
                turn.feed(event)
                if event.type == "text":
                    print(event.text, end="", flush=True)
        if not turn.answers:
            return
    raise RuntimeError("The model was still calling tools after ten turns")


async def whole(client: AsyncAnthropic, session: Session, history: list, **request) -> None:
    """The same loop, without streaming."""
    for _ in range(10):
        response = await client.messages.create(
            messages=history, tools=anthropic.declare(session.tools), **request
        )
        calls = anthropic.parse(response)
        results = await session.call_all(calls) + session.take_updates()
        history += [anthropic.message(response), *anthropic.render(results, calls=calls)]
        if not results:
            return
    raise RuntimeError("The model was still calling tools after ten turns")


async def main(model: str, question: str) -> None:
    history = [{"role": "user", "content": question}]
    async with AsyncAnthropic() as client, Runtime([count_stock]) as rt:
        await streamed(client, rt, history, model=model, max_tokens=1024)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
