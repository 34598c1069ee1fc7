"""An agent loop for Chat Completions, at any base URL.

python openai_chat_loop.py qwen3 "How warm is Oslo?" --base-url http://localhost:11434/v1
"""

import argparse
import asyncio
import os

from openai import AsyncOpenAI

from toolrt import Runtime, ToolError, tool
from toolrt.providers import openai_chat

CELSIUS = {"Oslo": 4, "Lima": 22}


@tool
async def temperature(city: str) -> int:
    """Give a city's temperature in degrees Celsius."""
    if city not in CELSIUS:
        raise ToolError(f"There is no station in {city}. Try one of {sorted(CELSIUS)}.")
    return CELSIUS[city]


async def ask(client: AsyncOpenAI, model: str, question: str, max_turns: int = 10) -> str:
    messages = [{"role": "user", "content": question}]
    async with Runtime([temperature]) as rt:
        for _ in range(max_turns):
            response = await client.chat.completions.create(
                model=model, messages=messages, tools=openai_chat.declare(rt.tools)
            )
            # Not the SDK's own message: some servers leave its ids empty, or repeat them.
            messages.append(openai_chat.message(response))
            calls = openai_chat.parse(response)
            if not calls:
                return messages[-1]["content"]
            messages += openai_chat.render(await rt.call_all(calls))
    raise RuntimeError(f"The model was still calling tools after {max_turns} turns")


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("question")
    parser.add_argument("--base-url")
    args = parser.parse_args()
    key = os.environ.get("OPENAI_API_KEY", "unused")  # A local server needs none.
    async with AsyncOpenAI(base_url=args.base_url, api_key=key) as client:
        print(await ask(client, args.model, args.question))


if __name__ == "__main__":
    asyncio.run(main())
