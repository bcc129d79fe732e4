"""Runs the services of docker-compose.yml as plain processes, for want of a Docker engine.

Commands, environment, volumes, networks and health checks all come from `docker compose config` and
the Dockerfile. A path in a container becomes the volume's folder, and a host name an address. Each
service gets a network namespace where that is allowed, and otherwise a loopback address of its own.
"""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent


def compose_command():
    for command in (["docker-compose"], ["docker", "compose"]):
        with suppress(OSError):
            if subprocess.run([*command, "version"], capture_output=True).returncode == 0:
                return command
    return None


HAS_TOOLS = compose_command() and shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")


def configuration(folder, *files, **environment):
    named = [word for file in files for word in ("-f", file)]
    command = [*compose_command(), *named, "--profile", "tools", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | environment))


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Stack:
    def __init__(self, folder):
        self.folder, self.project = folder, folder / "project"
        ignore = shutil.ignore_patterns("__pycache__")
        for name in ("fedpeel", "deploy"):
            shutil.copytree(ROOT / name, self.project / name, ignore=ignore)
        for name in ("docker-compose.yml", "pyproject.toml", ".gitignore"):
            shutil.copy(ROOT / name, self.project)
        config = configuration(self.project, FEDPEEL_UID=str(os.getuid()))
        self.services, self._networks = config["services"], list(config["networks"])
        # A further site, as deploy/site.yml starts it. `up` leaves it out, as it has a profile.
        federation = self.project / "federation"
        places = {"KEYS": str(federation / "sites/north"), "DATA": str(federation / "data/north")}
        north = configuration(self.project, "deploy/site.yml", **places)["services"]["site"]
        self.services["north"] = north | {"networks": {"sites": None}, "profiles": []}
        lines = re.findall(r"^ENV (.*)", (ROOT / "Dockerfile").read_text(), re.M)
        self._image = dict(word.split("=") for line in lines for word in line.split())
        self._mark, self._running, self._ever = secrets.token_hex(3), {}, {}
        self._loopback = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}"
        try:
            self._wire()
            self.isolated = True
        except (OSError, subprocess.CalledProcessError):
            self._unwire()
            self.isolated = False

    def up(self, *names):
        """Start services after those that they depend on, as `docker compose up` does."""
        for name in names or [at for at, own in self.services.items() if "profiles" not in own]:
            if name in self._running:
                continue
            for needed, how in self.services[name].get("depends_on", {}).items():
                self.up(needed)
                if how["condition"] == "service_healthy":
                    self.await_health(needed)
                else:
                    assert self._running[needed].wait(300) == 0, self.log(needed)
            self._running[name] = self._start(name)
            if self.services[name].get("restart"):
                threading.Thread(target=self._supervise, args=(name,), daemon=True).start()

    def run(self, name, *command, entrypoint=None, timeout=900):
        """Run a command as `docker compose run` does, and return its exit status and output."""
        with tempfile.TemporaryFile("w+") as output:  # a pipe would wait for its children too
            status = self._start(name, command, entrypoint, output).wait(timeout)
            output.seek(0)
            return status, output.read()

    def start(self, name, *command, entrypoint=None):
        return self._start(name, command, entrypoint, subprocess.PIPE)

    def await_health(self, name):
        check, deadline = self.services[name]["healthcheck"]["test"][1:], time.monotonic() + 180
        while self.run(name, *check, entrypoint=[])[0]:
            assert time.monotonic() < deadline, self.log(name)
            time.sleep(1)

    def kill(self, name, restart=True):
        """End all of a service's processes, as `docker kill` does. Its restart policy applies."""
        if not restart:
            del self._running[name]
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("FEDPEEL_CONTAINER") == f"{self._mark}-{name}":
                    process.kill()
        with suppress(KeyError, ProcessLookupError):
            os.killpg(self._ever[name].pid, signal.SIGKILL)  # nginx overwrites its environment

    def stop(self, name):
        """Ask a service's first process to end, as `docker stop` does."""
        process = self._running.pop(name)
        process.terminate()
        process.wait(10)

    def down(self):
        self._running = {}
        for name in self.services:
            self.kill(name)
        self._unwire()

    def log(self, name, most=4000):
        return (self.folder / f"{name}.log").read_text()[-most:]

    def path(self, name, inside):
        return Path(self._translated(name, inside))

    def _supervise(self, name):
        while process := self._running.get(name):
            process.wait()
            time.sleep(5)
            if self._running.get(name) is not process:
                return
            self._running[name] = self._start(name)

    def _start(self, name, command=(), entrypoint=None, output=None):
        service, root = self.services[name], self.folder / name
        for folder in ("work", "tmp"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        first = service.get("entrypoint") or [] if entrypoint is None else entrypoint
        words = [
            self._translated(name, word)
            for word in (*first, *(command or service.get("command") or ()))
        ]
        if words[0] == "nginx" and os.getuid() == 0:  # in its image, it has one user throughout
            words += ["-g", "user root;"]
        settings = self._image | (service.get("environment") or {})
        environment = {key: self._translated(name, value) for key, value in settings.items()} | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            # A machine may choose OpenBLAS's kernels, and others round differently.
            **{key: value for key, value in os.environ.items() if key.startswith("OPENBLAS_")},
            "FEDPEEL_CONTAINER": f"{self._mark}-{name}",
            "FEDPEEL_SITE_PORT": str(self._port(name)),
        }
        runs = self.path(name, "/work/runs")
        if runs != root / "work/runs" and not (root / "work/runs").is_symlink():
            (root / "work/runs").symlink_to(runs)
        space = f"{self._mark}-{self._host_of(name)}"
        inside = ["ip", "netns", "exec", space] if self.isolated else []
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                [*inside, *words],
                cwd=self.path(name, service.get("working_dir", "/work")),
                env=environment,
                stdout=output or log,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
        if not output:
            self._ever[name] = process
        return process

    def _translated(self, name, text):
        places = {at: self.folder / name / at[1:] for at in ("/state", "/work", "/tmp")}
        places |= {"/source": self.project, "/federation": self.project / "federation"}
        for volume in self.services[name].get("volumes", ()):
            source = self.folder / "volumes" / volume["source"]  # a bind's source is absolute
            if source.is_file():
                content, source = source.read_text(), self.folder / name / source.name
                if volume["target"] in text:
                    source.write_text(self._translated(name, content))
            else:
                source.mkdir(parents=True, exist_ok=True)
            places[volume["target"]] = source
        host = self._host_of(name)
        own = "127.0.0.1" if self.isolated else self._address(host, host)
        text = text.replace("127.0.0.1", own).replace(
            "0.0.0.0", "0.0.0.0" if self.isolated else own
        )
        text = text.replace(f"{own}:9094", f"127.0.0.1:{self._port(name)}")
        text = text.replace("hosts=proxy", f"hosts=[{self._addresses('proxy')}]")
        text = re.sub(r"\bproxy(?=:\d)", self._address("proxy", name), text)
        longest_first = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
        inside = rf"(?<![\w/])(?!{re.escape(str(self.folder))})({longest_first})\b"
        return re.sub(inside, lambda found: str(places[found[0]]), text)

    def _host_of(self, name):
        """Return the service in whose network namespace this one runs."""
        mode = self.services[name].get("network_mode", "")
        return mode.removeprefix("service:") if mode.startswith("service:") else name

    def _port(self, name):
        """Return the port of a site's SuperNode, which is always on 127.0.0.1."""
        return 9094 + (0 if self.isolated else list(self.services).index(name))

    def _address(self, name, seen_from):
        number = list(self.services).index(name) + 2
        if not self.isolated:
            return f"{self._loopback}.{number}"
        own = list(self.services[name]["networks"])
        common = [each for each in own if each in self.services[seen_from].get("networks", ())]
        return f"10.77.{self._networks.index((common or own)[0])}.{number}"

    def _addresses(self, name):
        return ",".join(sorted({self._address(name, other) for other in self.services}))

    def _wire(self):
        """Make a bridge for each network, in a namespace that leaves the host's untouched."""
        hub = f"{self._mark}-hub"
        ip("netns", "add", hub)
        for network in self._networks:
            ip("-n", hub, "link", "add", network, "up", "type", "bridge")
        for number, (name, service) in enumerate(self.services.items(), start=2):
            space = f"{self._mark}-{name}"
            ip("netns", "add", space)
            ip("-n", space, "link", "set", "lo", "up")
            for network in service.get("networks", ()):
                at = self._networks.index(network)
                pair = ["type", "veth", "peer", "name", network, "netns", space]
                ip("-n", hub, "link", "add", f"v{at}-{number}", "up", "master", network, *pair)
                ip("-n", space, "address", "add", f"10.77.{at}.{number}/24", "dev", network)
                ip("-n", space, "link", "set", network, "up")

    def _unwire(self):
        for name in ("hub", *self.services):
            with suppress(OSError, subprocess.CalledProcessError):
                ip("netns", "delete", f"{self._mark}-{name}")
