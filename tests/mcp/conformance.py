"""The tools that the official conformance suite expects a server to have."""

import asyncio

import mcp_types as types

from toolrt import Audio, File, Image, RunContext, ToolError, ToolFlag, tool
from toolrt.mcp import Server, request_context

IMAGE = Image(b"\x89PNG", "image/png")
FILE = File(b"A note.", "text/plain", "note.txt")


@tool
async def progress(ctx: RunContext) -> str:
    for done in (0, 50, 100):
        ctx.progress(done=done, total=100)
        await asyncio.sleep(0.02)  # The suite's client drops reports that come with the answer.
    return "Done."


@tool
async def fail() -> None:
    raise ToolError("This tool always fails.")


# These three reach the client through the SDK, which has deprecated logging and sampling.
@tool
async def log() -> str:
    request = request_context()
    for step in ("started", "working", "finished"):
        await request.session.send_log_message("info", step, related_request_id=request.request_id)
    return "Logged."


@tool
async def sample(prompt: str) -> str:
    request = request_context()
    message = types.SamplingMessage(role="user", content=types.TextContent(text=prompt))
    reply = await request.session.create_message(
        [message], max_tokens=100, related_request_id=request.request_id
    )
    return reply.content.text


@tool
async def elicit(message: str) -> object:
    request = request_context()
    fields = {"username": {"type": "string"}, "email": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    return (await request.session.elicit_form(message, schema, request.request_id)).content


async def ask(message, field):
    request = request_context()
    schema = {"type": "object", "properties": {field: {"type": "string"}}}
    return (await request.session.elicit_form(message, schema, request.request_id)).content


NEEDS_TASK = {"mcp": {"execution": {"taskSupport": "required"}}}


@tool(flags=ToolFlag.CANCELLABLE)
async def slow_compute(ctx: RunContext, seconds: float, label: str = "") -> str:
    await ctx.update("Started.")
    await asyncio.sleep(seconds / 20)
    return f"Computed {label}."


@tool(metadata=NEEDS_TASK)
async def failing_job(ctx: RunContext) -> None:
    await ctx.update("Started.")
    raise ToolError("The job failed.")


@tool
async def protocol_error_job(ctx: RunContext) -> None:
    await ctx.update("Started.")
    raise RuntimeError


@tool
async def confirm_delete(ctx: RunContext, filename: str) -> object:
    await ctx.update("Started.")
    return await ask(f"Delete {filename}?", "confirm")


@tool
async def multi_input(ctx: RunContext) -> object:
    await ctx.update("Started.")
    return await asyncio.gather(ask("Who?", "name"), ask("Sure?", "confirm"))


@tool(metadata=NEEDS_TASK)
async def ask_and_then_work(ctx: RunContext) -> object:
    name = await ask("Who?", "name")
    await ctx.update("Started.")
    return name


@tool
async def greet(name: str) -> str:
    return f"Hello, {name}!"


def giving(value, parameters=None):
    return tool(parameters=parameters, execute=lambda args, ctx: value)


SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
    "properties": {"name": {"type": "string"}, "address": {"$ref": "#/$defs/address"}},
    "allOf": [{"anyOf": [{"required": ["name"]}, {"required": ["address"]}]}],
    "if": {"required": ["name"]},
    "then": {"required": ["address"]},
    "else": {"required": ["name"]},
    "additionalProperties": False,
}
HEADER = {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
TOOLS = {
    "test_simple_text": giving("Some text."),
    "test_image_content": giving(IMAGE),
    "test_audio_content": giving(Audio(b"RIFF", "audio/wav")),
    "test_embedded_resource": giving(FILE),
    "test_multiple_content_types": giving(["Both:", IMAGE, FILE]),
    "test_tool_with_progress": progress,
    "test_error_handling": fail,
    "test_tool_with_logging": log,
    "test_sampling": sample,
    "test_elicitation": elicit,
    "json_schema_2020_12_tool": giving("Valid.", SCHEMA),
    "test_header": giving("Routed.", HEADER),
    "test_tool_with_task": ask_and_then_work,
    **{each.name: each for each in (greet, slow_compute, failing_job, protocol_error_job)},
    **{each.name: each for each in (confirm_delete, multi_input)},
}


async def set_level(ctx, params):
    return types.EmptyResult()


def build():
    tools = [each.replace(name=name, description=name) for name, each in TOOLS.items()]

    @tool
    async def test_trigger_tool_change() -> None:
        """Announce a change."""
        server.runtime.set_tools(server.runtime.tools)

    server = Server([*tools, test_trigger_tool_change], version="1")
    server.sdk.add_request_handler("logging/setLevel", types.SetLevelRequestParams, set_level)
    return server
