"""Runs a standalone Flink cluster and Beam's job server on loopback, until interrupted.

When they are ready it prints one line: the options that send `packmix build` there. Each slot is a
task manager with a folder of its own. Workers inherit this process's environment, so set any
storage credentials first. Run it with the Python of `scripts/venv.sh core`.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
HOST = "127.0.0.1"
START_SECONDS = 300

JOB_MANAGER = "org.apache.flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint"
TASK_MANAGER = "org.apache.flink.runtime.taskexecutor.TaskManagerRunner"
JOB_SERVER = HERE / "LoopbackJobServer.java"
# Flink's serializers reach into these packages, which Java 17 closes by default.
OPENED = ["io", "lang", "lang.reflect", "net", "nio", "text", "time", "util", "util.concurrent"]
OPENED += ["util.concurrent.atomic", "util.concurrent.locks"]

SETTINGS = {
    "jobmanager.rpc.address": HOST,
    "jobmanager.bind-host": HOST,
    "rest.address": HOST,
    "rest.bind-address": HOST,
    "taskmanager.host": HOST,
    "taskmanager.bind-host": HOST,
    # Every process has the same jars already.
    "classloader.resolve-order": "parent-first",
    # A refused heartbeat reveals a dead task manager at once; a busy machine gets longer.
    "heartbeat.interval": "1s",
    "heartbeat.timeout": "120s",
    "pekko.ask.timeout": "120s",
    "restart-strategy.type": "fixed-delay",
    # One dead task manager can cost several, as each of its lost results is missed in turn.
    "restart-strategy.fixed-delay.attempts": 6,
    "restart-strategy.fixed-delay.delay": "3s",
    # Flink's start scripts would derive these from one total.
    "taskmanager.cpu.cores": 1,
    "taskmanager.memory.framework.heap.size": "128m",
    "taskmanager.memory.framework.off-heap.size": "128m",
    "taskmanager.memory.task.heap.size": "896m",
    "taskmanager.memory.task.off-heap.size": "256m",
    "taskmanager.memory.jvm-metaspace.size": "256m",
    "taskmanager.memory.jvm-overhead.min": "192m",
    "taskmanager.memory.jvm-overhead.max": "192m",
}

SEPARATE_WORKERS = [
    "--environment_type=PROCESS",
    f"--environment_option=process_command={HERE / 'boot.py'}",
]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [held.getsockname()[1] for held in sockets]


@contextlib.contextmanager
def run_java(jars: str, folder: Path, *arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a main class in `folder`, as a process group that includes any workers it starts."""
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    command = ["java", "-Xmx3g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", f"{jars}/*"]
    command += [f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in OPENED]
    command += [f"-Djava.io.tmpdir={folder / 'tmp'}", "-Dorg.slf4j.simpleLogger.showDateTime=true"]
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TMPDIR": str(folder / "tmp"),
    }
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            [*command, *map(str, arguments)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    (folder / "pid").write_text(str(process.pid))
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(ready: Callable[[], bool], processes: dict[Path, subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        for folder, process in processes.items():
            if process.poll() is not None:
                log = (folder / "log").read_text(errors="replace")
                sys.exit(f"{folder.name} stopped while starting:\n{log[-3000:]}")
        with contextlib.suppress(OSError):
            if ready():
                return
        time.sleep(0.5)
    sys.exit(f"Flink was not ready after {START_SECONDS} seconds")


@contextlib.contextmanager
def run_cluster(folder: Path, task_managers: int, slots: int) -> Iterator[list[str]]:
    """Starts every process under `folder`, and yields the Beam options that reach them."""
    fetched = subprocess.run([HERE / "fetch.sh"], stdout=subprocess.PIPE, text=True)
    if fetched.returncode:
        sys.exit(fetched.returncode)
    rpc_port, rest_port, job_port, artifact_port = free_ports(4)
    settings = SETTINGS | {
        "jobmanager.rpc.port": rpc_port,
        "rest.port": rest_port,
        "taskmanager.numberOfTaskSlots": slots,
        # Each slot gets what Flink's defaults give a whole task manager.
        "taskmanager.memory.network.min": f"{128 * slots}m",
        "taskmanager.memory.network.max": f"{128 * slots}m",
        "taskmanager.memory.managed.size": f"{512 * slots}m",
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text("".join(f"{k}: {v}\n" for k, v in settings.items()))

    commands = {
        "job-manager": [JOB_MANAGER, "--configDir", folder],
        "job-server": [
            *(JOB_SERVER, "--flink-master", f"{HOST}:{rest_port}"),
            *("--job-host", HOST, "--job-port", job_port, "--artifact-port", artifact_port),
            *("--expansion-port", -1),
        ],
        **{
            f"task-manager-{n}": [TASK_MANAGER, "--configDir", folder] for n in range(task_managers)
        },
    }

    def ready() -> bool:
        socket.create_connection((HOST, job_port), timeout=10).close()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{HOST}:{rest_port}/overview", timeout=10) as response:
            return bool(json.load(response)["taskmanagers"] == task_managers)

    with contextlib.ExitStack() as stack:
        jars = fetched.stdout.strip()
        processes = {
            folder / name: stack.enter_context(run_java(jars, folder / name, *command))
            for name, command in commands.items()
        }
        wait_until(ready, processes)
        yield [
            "--runner=FlinkRunner",
            f"--flink_master={HOST}:{rest_port}",
            f"--job_endpoint={HOST}:{job_port}",
            # Without this, every stage of a pipeline starts its workers again.
            "--environment_cache_millis=10000",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=2, help="the most parallelism to allow")
    parser.add_argument("--folder", type=Path, help="where logs stay; by default they are removed")
    parser.add_argument(
        "--local-paths", action="store_true", help="run workers in the launcher, with its files"
    )
    arguments = parser.parse_args()
    if arguments.slots < 1:
        parser.error("--slots must be 1 or more")
    task_managers, slots, workers = arguments.slots, 1, SEPARATE_WORKERS
    if arguments.local_paths:
        # Task managers number their workers alike, so in one launcher they stop each other's.
        task_managers, slots, workers = 1, arguments.slots, ["--environment_type=LOOPBACK"]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    with tempfile.TemporaryDirectory(prefix="flink-") as temporary:
        folder = (arguments.folder or Path(temporary)).resolve()
        with run_cluster(folder, task_managers, slots) as options:
            print(f"Flink is ready, with logs in {folder}. Ctrl-C stops it.", file=sys.stderr)
            print(shlex.join(options + workers), flush=True)
            while True:
                signal.pause()


if __name__ == "__main__":
    main()
