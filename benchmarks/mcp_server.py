"""Serves one tool over stdio, through toolrt or the SDK: `python -m benchmarks.mcp_server sdk`."""

import asyncio
import sys


async def forecast(city: str, days: int, metric: bool) -> str:
    """Forecast the weather."""
    await asyncio.sleep(0)
    return f"{city} {days}"  # No other call has this answer, which shows that the body ran.


if __name__ == "__main__":
    if sys.argv[1] == "sdk":
        from benchmarks.peers.mcp import server_of

        server_of(forecast).run("stdio")
    else:
        from toolrt import tool
        from toolrt.mcp import Server

        asyncio.run(Server([tool(forecast)]).serve_stdio())
