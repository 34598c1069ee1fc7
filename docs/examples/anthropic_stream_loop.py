"""A streaming agent loop for Anthropic. Each tool starts while the model is still writing.

ANTHROPIC_API_KEY=... python anthropic_stream_loop.py MODEL "Are A1 and B2 in stock?"
"""

import asyncio
import sys

from anthropic import AsyncAnthropic

from toolrt import Runtime, ToolFlag, tool
from toolrt.providers import anthropic

STOCK = {"A1": 3, "B2": 0}


@tool(flags=ToolFlag.CANCELLABLE, timeout=10)
async def count_stock(sku: str) -> int:
    """Count the units of a product that are in stock."""
    return STOCK.get(sku, 0)


async def ask(
    client: AsyncAnthropic, rt: Runtime, model: str, question: str, max_turns: int = 10
) -> None:
    messages = [{"role": "user", "content": question}]
    for _ in range(max_turns):
        calls, handles = anthropic.Stream(), []
        async with client.messages.stream(
            model=model, max_tokens=1024, messages=messages, tools=anthropic.declare(rt.tools)
        ) as events:
            async for event in events:
                if event.type == "text":
                    print(event.text, end="", flush=True)
                handles += map(rt.submit, calls.feed(event))
            message = await events.get_final_message()
        # A call that was cut off does not run, but it still needs its answer.
        handles += map(rt.submit, calls.close())
        if not handles:
            return
        replies = [await handle.reply() for handle in handles]
        messages.append({"role": "assistant", "content": message.content})
        messages += anthropic.render(replies + rt.take_updates())
    raise RuntimeError(f"The model was still calling tools after {max_turns} turns")


async def main(model: str, question: str) -> None:
    async with AsyncAnthropic() as client, Runtime([count_stock]) as rt:
        await ask(client, rt, model, question)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
