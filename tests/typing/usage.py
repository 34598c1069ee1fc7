"""Checked by mypy, never run. Each `type: ignore` marks a mistake that mypy has to catch."""

from dataclasses import dataclass
from typing import Any, TypedDict, assert_type

from pydantic import BaseModel

from toolrt import RunContext, Runtime, Tool, ToolFlag, tool


class Search(BaseModel):
    query: str


class Keys(TypedDict):
    query: str


@dataclass
class User:
    admin: bool


async def run(args: Search, ctx: RunContext[User]) -> list[str]:
    assert_type(ctx.userdata, User)
    ctx.userdata.name  # type: ignore[attr-defined]  # noqa: B018
    return [args.query]


def run_plain(args: Keys, ctx: RunContext[User]) -> int:
    return len(args["query"])


async def run_raw(args: dict[str, Any], ctx: RunContext[None]) -> str:
    return str(args)


search = tool(name="search", parameters=Search, execute=run, duplicate_key=lambda args: args.query)
assert_type(search, Tool[Search, User, list[str]])
assert_type(tool(parameters=Keys, execute=run_plain), Tool[Keys, User, int])
assert_type(tool(parameters={"type": "object"}, execute=run_raw), Tool[dict[str, Any], None, str])
assert_type(tool(execute=run_raw), Tool[dict[str, Any], None, str])
assert_type(search.replace(enabled=lambda user: user.admin), Tool[Search, User, list[str]])
tool(parameters=User, execute=lambda args, ctx: args.admin)
tool(parameters=User, execute=lambda args, ctx: args.name)  # type: ignore[attr-defined]

tool(parameters=User, execute=run)  # type: ignore
tool(execute=run)  # type: ignore
tool(execute=run_raw, on_duplicate="ignore")  # type: ignore
tool(execute=run_raw, retries=3)  # type: ignore
search.replace(duplicate_key=lambda args: args.city)  # type: ignore[attr-defined]
search.replace(enabled=lambda user: user.name)  # type: ignore[attr-defined]
search.replace(timeout="soon")  # type: ignore[arg-type]


@tool
async def find(query: str, limit: int = 10) -> list[str]:
    return [query] * limit


@tool(flags=ToolFlag.CANCELLABLE, duplicate_key=lambda args: args["text"])
def count(text: str) -> int:
    return len(text)


@tool
async def loose(options: dict[str, Any]) -> dict[str, Any]:
    return options


@tool(timeout=1)
async def looser(options: Any) -> str:
    return str(options)


class Shop:
    @tool(timeout=1)
    async def price(self, item: str) -> float:
        return len(item)

    @tool
    def stock(self, item: str) -> int:
        return len(item)


async def main() -> None:
    assert_type(await find("tea", limit=1), list[str])
    assert_type(count("tea"), int)
    assert_type(await Shop().price("tea"), float)
    assert_type(Shop().stock("tea"), int)
    assert_type(find.replace(), Tool[dict[str, Any], Any, list[str]])
    assert_type(await loose({}), dict[str, Any])
    assert_type(await looser(1), str)
    await find(1)  # type: ignore[arg-type]
    await Shop().price()  # type: ignore[call-arg]
    Runtime([search, find, count, Shop().price], userdata=User(admin=True))
    Runtime([search], userdata="someone")  # type: ignore
