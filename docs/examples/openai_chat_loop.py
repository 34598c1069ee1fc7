"""An agent loop for Chat Completions, at any base URL, with streamed or whole responses.

python openai_chat_loop.py qwen3 "How warm is Oslo?" --base-url http://localhost:11434/v1
"""

import argparse
import asyncio
import os

from openai import AsyncOpenAI

from toolrt import Runtime, Session, ToolError, tool
from toolrt.providers import StreamedTurn, openai_chat

CELSIUS = {"Oslo": 4, "Lima": 22}


@tool
async def temperature(city: str) -> int:
    """Give a city's temperature in degrees Celsius."""
    if city not in CELSIUS:
        raise ToolError(f"There is no station in {city}. Try one of {sorted(CELSIUS)}.")
    return CELSIUS[city]


async def streamed(client: AsyncOpenAI, session: Session, history: list, **request) -> None:
    """Go on until the model calls no more tools. Each starts while the model is still writing."""
    for _ in range(10):
        async with (
            StreamedTurn(openai_chat, session, history) as turn,
            await client.chat.completions.create(
                messages=history, tools=openai_chat.declare(session.tools), stream=True, **request
            ) as chunks,
        ):
            async for chunk in chunks:
                turn.feed(chunk)
        if not turn.answers:
            return
    raise RuntimeError("The model was still calling tools after ten turns")


async def whole(client: AsyncOpenAI, session: Session, history: list, **request) -> None:
    """The same loop, without streaming."""
    for _ in range(10):
        response = await client.chat.completions.create(
            messages=history, tools=openai_chat.declare(session.tools), **request
        )
        calls = openai_chat.parse(response)
        results = await session.call_all(calls) + session.take_updates()
        # Not the SDK's own message: some servers leave its ids empty, or repeat them.
        history += [openai_chat.message(response), *openai_chat.render(results, calls=calls)]
        if not results:
            return
    raise RuntimeError("The model was still calling tools after ten turns")


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("question")
    parser.add_argument("--base-url")
    parser.add_argument("--whole", dest="loop", action="store_const", const=whole, default=streamed)
    args = parser.parse_args()
    key = os.environ.get("OPENAI_API_KEY", "unused")  # A local server needs none.
    history = [{"role": "user", "content": args.question}]
    async with (
        AsyncOpenAI(base_url=args.base_url, api_key=key) as client,
        Runtime([temperature]) as rt,
    ):
        await args.loop(client, rt, history, model=args.model)
    print(history[-1]["content"])


if __name__ == "__main__":
    asyncio.run(main())
