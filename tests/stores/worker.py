"""Worker processes. This program forks one for each connection to the socket that it is given.

A worker reads its settings and then its orders as JSON lines, and answers likewise. Each body
appends to one file that all share. Appends are atomic, so the order of the lines is the order of
the events, whatever toolrt believes.
"""

import asyncio
import gc
import json
import logging
import os
import signal
import socket
import sys

from tests.stores.places import Place, intercept
from toolrt import CancelUnknownError, RunContext, Runtime, ToolFlag, keep_results, tool

STEPS = ["record", "body", "effect", "result", "reply", "receipt"]


class Worker:
    def __init__(self):
        self.tools = self._tools()  # Once, before any fork.

    def set_up(self, settings, writer):
        self.log = os.open(settings["log"], os.O_WRONLY | os.O_APPEND)
        self.writer = writer
        self.trap = settings.get("trap", (None, None))  # A step, and a signal to take there.
        self.commits = 0
        self.talking = asyncio.Lock()  # A process that is paused inside SQLite would block it.

    def _tools(self):
        async def body(key: str, ctx: RunContext, seconds: float = 0, commit: bool = False):
            place = f"{ctx.name} {key}"
            self.note("start", place, ctx.call_id, ctx.fence)
            try:
                await asyncio.sleep(seconds / 2)
                if commit:
                    ctx.commit()
                await asyncio.sleep(seconds / 2)
                return ctx.fence
            except asyncio.CancelledError:
                await asyncio.sleep(0.002)  # A replacement has to wait for the cleanup too.
                raise
            finally:
                self.note("end", place, ctx.call_id, ctx.fence)

        async def pay(key: str, ctx: RunContext, seconds: float = 0):
            await asyncio.sleep(seconds)
            self.note("paid", key, ctx.call_id, ctx.idempotency_key)
            async with self.talking:
                self.spring("effect")
            await asyncio.sleep(seconds)
            return f"paid {key}"

        def keyed(name, policy, flags=ToolFlag.CANCELLABLE, function=body, **options):
            options |= {"duplicate_key": lambda args: args["key"], "duplicate_within": "global"}
            return tool(function, name=name, on_duplicate=policy, flags=flags, **options)

        return [
            *(keyed(policy, policy) for policy in ("reject", "replace", "confirm", "queue")),
            keyed("firm", "reject", ToolFlag.NONE),
            keyed("once", "queue", remember=600),
            keyed("pay", "queue", ToolFlag.NONE, pay, remember=3600),
            keyed("pay_or_allow", "allow", ToolFlag.NONE, pay, remember=3600),
            keyed("pay_or_reject", "reject", ToolFlag.NONE, pay, remember=3600),
            keyed("pay_by_key", "queue", ToolFlag.NONE, pay, remember=3600, idempotent=True),
        ]

    def note(self, *event):
        os.write(self.log, f"{json.dumps(event)}\n".encode())

    def say(self, number, answer):
        self.writer.write(f"{json.dumps([number, answer])}\n".encode())

    def spring(self, step):
        if self.trap[0] == step:
            number, self.trap = self.trap[1], (None, None)
            self.note("trapped", step, None, None)
            os.kill(os.getpid(), number)

    async def around_commit(self, commit, batch):
        """A call's row is written twice: before its body, and with its result."""
        steps = [None, None]
        if self.trap[0] and any(key.startswith("c:") for _, key, _, _ in batch.writes):
            steps = ["result", "reply"] if self.commits else ["record", "body"]
            self.commits += 1
        async with self.talking:
            if steps[0]:
                self.spring(steps[0])
            answer = await commit(batch)
            if steps[1]:
                self.spring(steps[1])
        return answer

    async def pause(self, rt, number):
        async with self.talking:
            self.say(number, None)
            os.kill(os.getpid(), signal.SIGSTOP)

    async def cancel(self, rt, number, call_id):
        try:
            self.say(number, await rt.cancel(call_id))
        except CancelUnknownError:
            self.say(number, "unknown")

    async def call(self, rt, number, name, arguments, call_id):
        reply = await rt.call(name, arguments, call_id=call_id)
        self.say(number, [reply.status, reply.content])

    async def request(self, rt, number, session_id, name, arguments, call_id):
        """As a web handler: a session for one request, whose results count once they are sent."""
        async with rt.session(session_id, tenant="t") as session:
            with keep_results(session):
                results = session.take_updates()
                results.append(await session.call(name, arguments, call_id=call_id))
                self.say(number, [[each.call_id, each.status, each.content] for each in results])
            if self.trap[0]:
                async with self.talking:
                    self.spring("receipt")

    async def race(self, rt, number, calls):
        replies, pending = [], iter(calls)

        async def client(id):
            async with rt.session(str(id)) as session:
                for name, arguments, call_id in pending:
                    reply = await session.call(name, arguments, call_id=call_id)
                    replies.append([reply.call_id, reply.status, reply.reused_from])
                replies.extend([update.call_id, "extra", None] for update in session.take_updates())

        await asyncio.gather(*map(client, range(12)))
        self.say(number, replies)


async def work(worker, connection):
    reader, writer = await asyncio.open_connection(sock=connection, limit=1 << 24)
    settings = json.loads(await reader.readline())
    worker.set_up(settings, writer)
    place = Place(settings["kind"], settings["address"], prefix=settings["prefix"])
    coordinator = place.coordinator(lease=settings["lease"], timeout=settings["timeout"])
    async with Runtime(worker.tools, coordinator=coordinator) as rt, asyncio.TaskGroup() as group:
        intercept(rt, worker.around_commit)
        worker.say(0, os.getpid())
        async for line in reader:
            number, verb, *words = json.loads(line)
            group.create_task(getattr(worker, verb)(rt, number, *words))
        os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=int(sys.argv[1]))
    worker = Worker()
    logging.getLogger("toolrt").setLevel(logging.ERROR)
    gc.freeze()
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            asyncio.run(work(worker, connection))
        connection.close()
