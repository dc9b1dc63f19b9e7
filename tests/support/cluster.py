"""Hosts that are network namespaces, with no route out, and Ray on them.

Ray looks for its own address by way of a public one, and may ask cloud metadata services about accelerators. So none
of its processes, drivers included, ever runs in the machine's own namespace.
"""

import ctypes
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.server import PATIENCE, eventually, is_gone

_CLONE_NEWNET = 0x40000000
_PORT = 6379


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def _enter(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


class Host:
    def __init__(self, name, address, folder, shared_environment):
        self.name, self.address, self.folder = name, address, folder
        folder.mkdir()
        self.environment = shared_environment | {"RAY_TMPDIR": str(folder), "HOME": str(folder)}
        self._ray = None
        ip("netns", "add", name)
        ip("-n", name, "link", "set", "lo", "up")

    def set_link(self, state):
        ip("-n", self.name, "link", "set", "wire", state)

    @contextmanager
    def inside(self):
        """This thread is on the host, as are the sockets, threads and processes that it makes meanwhile."""
        assert "default" not in ip("-n", self.name, "route")
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as there:
            _enter(there)
            try:
                yield
            finally:
                _enter(home)

    def start_ray(self, *flags, hidden=None):
        """The folder `hidden` looks empty on this host."""
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", *flags]
        command += [f"--node-ip-address={self.address}", f"--object-store-memory={80 << 20}"]
        if hidden:
            command = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden, *command]
        log = self.folder / "ray.log"
        with self.inside(), log.open("w") as file:
            self._ray = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command],
                env=os.environ | self.environment | {"PYTHONUNBUFFERED": "1"},
                stdout=file,
                stderr=file,
            )
        eventually(lambda: "Ray runtime started" in log.read_text() or self._ray.poll() is not None)
        assert self._ray.poll() is None, log.read_text()

    def join(self, head, *flags, hidden=None):
        self.start_ray(f"--address={head.address}:{_PORT}", *flags, hidden=hidden)

    def run(self, script, *arguments, env=None):
        """A Python program's output, of which the last line is JSON."""
        path = self.folder / "script.py"
        path.write_text(textwrap.dedent(script))
        with self.inside():
            done = subprocess.run(
                [sys.executable, path, *map(str, arguments)],
                env=os.environ | self.environment | (env or {}),
                capture_output=True,
                text=True,
                timeout=2 * PATIENCE,
            )
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    def processes(self):
        found = []
        for pid in set(map(int, ip("netns", "pids", self.name).split())) - {os.getpid()}:
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found

    def actors(self):
        return [process for process in self.processes() if _title(process).startswith("ray::RayWorkerActor")]

    def workers(self):
        """Found by what they run, so that one which has lost its actor counts too."""
        return [
            process
            for process in self.processes()
            if "jumar.processes" in _title(process) and _variable(process, "RAY_RAYLET_PID")
        ]

    def listening(self, process):
        """The addresses and ports at which a process of this host takes connections."""
        tables = [Path(f"/proc/{process.pid}/net/{name}").read_text() for name in ("tcp", "tcp6")]
        own = set()
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # closed meanwhile
                own.add(os.readlink(path))
        rows = [line.split() for table in tables for line in table.splitlines()[1:]]
        doors = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
        return {
            (socket.inet_ntoa(bytes.fromhex(address)[::-1]) if len(address) == 8 else "IPv6", int(port, 16))
            for address, port in doors
        }

    def power_off(self):
        while left := [process for process in self.processes() if not is_gone(process)]:
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        if self._ray:
            self._ray.wait()

    def remove(self):
        self.power_off()
        ip("netns", "delete", self.name)


def _title(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _variable(process, name):
    with suppress(psutil.Error):
        return process.environ().get(name)
    return None


@contextmanager
def two_hosts(**variables):
    """Joined by one wire."""
    assert os.geteuid() == 0 and shutil.which("ip"), "network namespaces need root and iproute2"
    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ADDRESS": "",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "JUMAR_NUM_THREADS": "",
        **variables,
    }
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for Ray's socket names
        hosts = []
        for number in (1, 2):
            name = f"jumar-{os.getpid()}-{secrets.token_hex(2)}"
            hosts.append(Host(name, f"198.51.100.{number}", folder / str(number), environment))
            stack.callback(hosts[-1].remove)
        first, second = hosts
        ip("-n", first.name, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second.name)
        for host in hosts:
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "wire")
            host.set_link("up")
        yield hosts


@contextmanager
def ray_cluster(*flags, hidden=None, **variables):
    """The head and one more host, each started with these flags. The folder `hidden` is the head's alone."""
    with two_hosts(**variables) as (head, other):
        head.start_ray("--head", f"--port={_PORT}", "--include-dashboard=false", *flags)
        other.join(head, *flags, hidden=hidden)
        yield head, other
