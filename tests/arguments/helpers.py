"""Sends arguments through a real runtime, and reports what the body saw."""

from toolrt import Runtime, tool


async def echo(args, ctx):
    return args


def raw(schema, **options):
    return tool(name="subject", parameters=schema, execute=echo, **options)


def raw_field(schema):
    return raw({"type": "object", "properties": {"x": schema}})


def typed_field(annotation, default=...):
    def body(x: annotation = default):
        pass

    if default is ...:
        body.__defaults__ = None
    return tool(body, name="subject").replace(execute=echo)


async def send(subject, arguments, **options):
    async with Runtime([subject], **options) as rt:
        return await rt.call(subject.name, arguments)


async def accepted(subject, arguments):
    result = await send(subject, arguments)
    assert result.status == "ok", result.content
    return result.output


async def refused(subject, arguments, **options):
    """Give the faults that the model is shown."""
    result = await send(subject, arguments, **options)
    assert result.status == "invalid", result
    return [line.removeprefix("- ") for line in result.content.splitlines()[1:]]


def same(left, right):
    """Equal, and of equal types throughout: Python holds 1, 1.0 and True equal."""
    return repr(left) == repr(right)
