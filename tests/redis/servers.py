"""Real servers on loopback, for the tests and the benchmark.

TOOLRT_REDIS_SERVER names another program, such as valkey-server. TOOLRT_REDIS_CLUSTER=1 starts
three nodes as a cluster.
"""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from tempfile import TemporaryDirectory

import redis
import redis.asyncio
from redis.backoff import NoBackoff
from redis.retry import Retry

PROGRAM = shutil.which(os.environ.get("TOOLRT_REDIS_SERVER", "redis-server"))
CLUSTER = os.environ.get("TOOLRT_REDIS_CLUSTER") == "1"
SLOTS = 16384


def connect(url, **options):
    """Give an asyncio client of the right kind."""
    return (redis.asyncio.RedisCluster if CLUSTER else redis.asyncio.Redis).from_url(url, **options)


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while True:
        with suppress(redis.ConnectionError):
            if condition():
                return
        assert time.monotonic() < deadline, "the server did not come up"
        time.sleep(0.02)


class Server:
    """One server or one cluster. It saves nothing, so a restart empties it."""

    def __init__(self):
        count = 3 if CLUSTER else 1
        ports = free_ports(2 * count)
        self._ports = list(zip(ports[:count], ports[count:], strict=True))
        self._folder = TemporaryDirectory()
        self._processes = []
        self.url = f"redis://127.0.0.1:{ports[0]}"

    def __enter__(self):
        try:
            self._launch()
            if CLUSTER:
                self._form_cluster()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def start(self):
        """Bring it up, whether it was killed, paused or neither."""
        if not self._processes:
            self._launch()
        self._signal(signal.SIGCONT)
        if CLUSTER:
            wait_until(lambda: all(i["cluster_state"] == "ok" for i in self.ask("CLUSTER INFO")))

    def kill(self):
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.wait()

    def pause(self):
        self._signal(signal.SIGSTOP)

    def ask(self, *command):
        """Give each node's answer to a command."""
        return self.on_each(lambda node: node.execute_command(*command))

    def on_each(self, action):
        answers = []
        for port, _ in self._ports:
            node = redis.Redis(
                "127.0.0.1", port, decode_responses=True, retry=Retry(NoBackoff(), 0)
            )
            with closing(node):
                answers.append(action(node))
        return answers

    def dump(self, prefix):
        """Give every key under a prefix, with its milliseconds to live and its contents."""

        def read(node, key):
            kind = node.type(key)
            # A record may have gone, and come back, since it was listed.
            return node.pttl(key), node.get(key) if kind == "string" else node.zrange(key, 0, -1)

        nodes = self.on_each(lambda node: {key: read(node, key) for key in node.keys(f"{prefix}*")})
        return {key: value for node in nodes for key, value in node.items()}

    def _launch(self):
        for port, bus in self._ports:
            options = {"bind": "127.0.0.1", "port": port, "save": "", "dir": self._folder.name}
            if CLUSTER:
                options["cluster-enabled"] = "yes"
                options["cluster-port"] = bus
                options["cluster-config-file"] = f"nodes-{port}.conf"
            words = [word for key, value in options.items() for word in (f"--{key}", str(value))]
            self._processes.append(subprocess.Popen([PROGRAM, *words], stdout=subprocess.DEVNULL))
        wait_until(lambda: self.ask("PING"))

    def _form_cluster(self):
        shares = iter(range(3))

        def join(node):
            share = next(shares)
            first, last = SLOTS * share // 3, SLOTS * (share + 1) // 3 - 1
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last)
            for port, bus in self._ports:
                node.execute_command("CLUSTER", "MEET", "127.0.0.1", port, bus)

        self.on_each(join)

    def _signal(self, number):
        for process in self._processes:
            process.send_signal(number)
