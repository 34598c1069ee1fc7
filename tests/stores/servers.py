"""Real servers on loopback, for the tests and the benchmarks.

TOOLRT_REDIS_SERVER names another program, such as valkey-server.
"""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from glob import glob
from pathlib import Path
from tempfile import TemporaryDirectory

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

REDIS = shutil.which(os.environ.get("TOOLRT_REDIS_SERVER", "redis-server"))
INITDB = max(glob("/usr/lib/postgresql/*/bin/initdb"), default=shutil.which("initdb"))
SLOTS = 16384


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while True:
        with suppress(redis.ConnectionError):
            if condition():
                return
        assert time.monotonic() < deadline, "the server did not come up"
        time.sleep(0.02)


class Server:
    """`start` brings it up, whether it was killed, paused or neither."""

    def __init__(self):
        self._folder = TemporaryDirectory()
        self._processes = []

    def __enter__(self):
        try:
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def start(self):
        if not self._processes:
            self._launch()
        self._signal(signal.SIGCONT)

    def kill(self):
        self._signal(signal.SIGKILL)
        while self._processes:
            self._processes.pop().wait()

    def pause(self):
        self._signal(signal.SIGSTOP)

    def _signal(self, number):
        for process in self._processes:
            process.send_signal(number)


class RedisServer(Server):
    """One server, or a cluster of three. Unless `persistent`, a restart empties it."""

    program = REDIS

    def __init__(self, cluster=False, persistent=False):
        super().__init__()
        count = 3 if cluster else 1
        ports = free_ports(2 * count)
        self._ports = list(zip(ports[:count], ports[count:], strict=True))
        self._persistent = persistent
        self.cluster = cluster
        self.url = f"redis://127.0.0.1:{ports[0]}"

    def start(self):
        super().start()
        if self.cluster:
            wait_until(lambda: all(i["cluster_state"] == "ok" for i in self.ask("CLUSTER INFO")))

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

    def _launch(self):
        for port, bus in self._ports:
            folder = Path(self._folder.name, str(port))
            folder.mkdir(exist_ok=True)
            options = {"bind": "127.0.0.1", "port": port, "save": "", "dir": folder}
            if self._persistent:  # What it has written outlives a kill, even without a sync.
                options |= {"appendonly": "yes", "appendfsync": "no"}
            if self.cluster:
                options |= {"cluster-enabled": "yes", "cluster-port": bus}
            words = [word for key, value in options.items() for word in (f"--{key}", str(value))]
            self._processes.append(subprocess.Popen([REDIS, *words], stdout=subprocess.DEVNULL))
        wait_until(lambda: self.ask("PING"))

    def _create(self):
        shares = iter(range(3))

        def join(node):
            share = next(shares)
            first, last = SLOTS * share // 3, SLOTS * (share + 1) // 3 - 1
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last)
            for port, bus in self._ports:
                node.execute_command("CLUSTER", "MEET", "127.0.0.1", port, bus)

        self._launch()
        if self.cluster:
            self.on_each(join)


class PostgresServer(Server):
    """It will not run as root, so root runs it as `postgres`."""

    program = INITDB

    def __init__(self, fsync=True):
        super().__init__()
        (self._port,) = free_ports(1)
        self._fsync = fsync
        self._user = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}
        self.url = f"postgresql://toolrt@127.0.0.1:{self._port}/postgres"

    def ask(self, query):
        return self._run("psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", query, self.url).strip()

    def kill(self):
        """As a crash: it stops at once, and has to recover from its log."""
        self._signal(signal.SIGCONT)
        while self._processes:
            process = self._processes.pop()
            process.send_signal(signal.SIGQUIT)
            process.wait()

    def _create(self):
        if self._user:
            shutil.chown(self._folder.name, **self._user)
        self._run("initdb", "-N", "-U", "toolrt", "-A", "trust", "-E", "UTF8", self._folder.name)

    def _launch(self):
        options = {
            "listen_addresses": "127.0.0.1",
            "port": self._port,
            "unix_socket_directories": "",
            "fsync": self._fsync,
        }
        words = [f"--{key}={value}" for key, value in options.items()]
        command = [Path(INITDB).with_name("postgres"), "-D", self._folder.name, *words]
        self._processes.append(
            subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd="/", **self._user)
        )
        wait_until(self._is_ready)

    def _is_ready(self):
        with suppress(subprocess.CalledProcessError):
            return self._run("pg_isready", "-d", self.url)

    def _run(self, program, *words):
        command = [Path(INITDB).with_name(program), *words]
        return subprocess.check_output(command, text=True, cwd="/", **self._user)

    def _signal(self, number):
        super()._signal(number)
        for process in self._processes:  # Each connection has a process of its own.
            subprocess.run(["pkill", f"-{number.value}", "-P", str(process.pid)], check=False)
