"""Three tools to try with `toolrt list`, `toolrt call` and `toolrt serve`."""

from toolrt import RunContext, ToolError, ToolFlag, tool

CATALOGUE = ["desk lamp", "floor lamp", "kettle"]


@tool(flags=ToolFlag.CANCELLABLE, on_duplicate="replace", timeout=10)
async def search(query: str, ctx: RunContext, limit: int = 10) -> list[str]:
    """Search the catalogue."""
    ctx.progress("searched the shelves", done=1, total=1)
    return [item for item in CATALOGUE if query in item][:limit]


@tool(on_duplicate="reject", duplicate_key="args")
async def order(item: str) -> dict[str, str]:
    """Order an item."""
    if item not in CATALOGUE:
        raise ToolError(f"We do not sell {item}.")
    return {"item": item, "state": "ordered"}


@tool(needs_approval=True)
async def refund(order_id: str) -> str:
    """Refund an order."""
    return f"Refunded {order_id}."


tools = [search, order, refund]
