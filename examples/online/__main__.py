"""Online learning: trainers publish versions, a server polls for them, and clients send requests.

Three faults are injected: a trainer is killed, a server worker is killed, and a corrupt version is
published. Run it as `python examples/online`, with servecore[rpc,serve]. It exits with 1 if an
answer is wrong, the corrupt version is served, or a request fails on a worker that was not killed.
"""

import argparse
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from report import check_traffic
from traffic import Connection, Traffic

import servecore as sc

HERE = Path(__file__).parent
WAIT_SECONDS = 120
SHARD = "-m servecore ps --trainers=2 --on-lost=drop"
SERVER = """-m servecore serve --workers=2 --http-port=0 --cache-config=local,size=16MiB
    --model-control-mode=poll --repository-poll-secs=0.2"""


def run(folder: Path) -> bool:
    models, ranker = folder / "models", folder / "models/ranker"
    sc.publish(models, "whoami", {}, files={"model.py": HERE / "whoami.py"})
    with ExitStack() as stack:

        def start(*arguments: object, **options: Any) -> subprocess.Popen[str]:
            command = [sys.executable, *map(str, arguments)]
            process = stack.enter_context(subprocess.Popen(command, text=True, **options))
            stack.callback(process.terminate)
            return process

        say("Starting two shards and two trainers")
        shards = [start(*SHARD.split(), stdout=subprocess.PIPE) for _ in range(2)]
        addresses = [address_of(shard, "tcp://") for shard in shards]
        trainers = [start(HERE / "trainer.py", rank, models, *addresses) for rank in range(2)]
        wait_until((ranker / "2").exists, "the first versions")

        say("Starting a server with two workers, and a stream of requests to each")
        log = stack.enter_context((folder / "server.log").open("w"))
        command = *SERVER.split(), f"--model-repository={models}"
        server = start(*command, stdout=subprocess.PIPE, stderr=log)
        address = address_of(server, "http://").removeprefix("http://")
        traffic = stack.enter_context(closing(Traffic(address)))
        for _ in range(2):
            wait_until(traffic.add_worker, "a worker")
        wait_for_next_version(ranker, traffic)

        say("Killing trainer 0")
        trainers[0].kill()
        trainers[0].wait()
        wait_for_next_version(ranker, traffic)

        say(f"Killing worker {(killed := traffic.workers[0])}")
        os.kill(killed, signal.SIGKILL)
        wait_until(lambda: traffic.failures, "its stream to break")
        wait_until(traffic.add_worker, "its replacement")
        say(f"  worker {traffic.workers[-1]} replaced it")
        wait_for_next_version(ranker, traffic)

        # Otherwise a newer, good version could appear before the server sees the corrupt one.
        with publishing_blocked(ranker):
            corrupt = publish_corrupt(ranker)
            say(f"Publishing version {corrupt}, with one bit of its weights flipped")
            wait_until_refused(corrupt, traffic)
        wait_for_next_version(ranker, traffic)

    record = {"answers": traffic.answers, "failures": traffic.failures}
    (folder / "traffic.json").write_text(json.dumps(record, default=vars))
    return check_traffic(models, traffic, killed=killed, corrupt=corrupt)


def wait_for_next_version(model: Path, traffic: Traffic) -> None:
    """Wait until both live workers have served a hit from a version published after this call."""
    last, live = newest_version(model), set(traffic.workers[-2:])
    wait_until(
        lambda: live <= {a.worker for a in traffic.answers if a.cached and a.version > last},
        f"hits of a version after {last}",
    )
    say("  both workers serve a newer version from the cache")


def wait_until_refused(version: int, traffic: Traffic) -> None:
    pending = set(traffic.workers[-2:])

    def ask_any_worker() -> bool:
        with closing(Connection(traffic.address)) as connection:
            for row in connection.post("/v2/repository/index"):
                is_refusal = row.get("version") == str(version) and row["state"] == "UNAVAILABLE"
                if is_refusal and connection.worker in pending:
                    pending.remove(connection.worker)
                    say(f"  worker {connection.worker} refused it: {row['reason']}")
        return not pending

    wait_until(ask_any_worker, f"both workers to refuse version {version}")


def publish_corrupt(model: Path) -> int:
    """Publish a version with one flipped bit. It would load and run, but fails its manifest."""
    version = newest_version(model) + 1
    copy = shutil.copytree(model / str(version - 1), model / ".corrupt")
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-1] ^= 0x80
    (copy / "model.safetensors").write_bytes(weights)
    copy.rename(model / str(version))
    return version


@contextmanager
def publishing_blocked(model: Path) -> Iterator[None]:
    """Hold the lock on the model's folder that `publish` takes."""
    descriptor = os.open(model, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def newest_version(model: Path) -> int:
    return max(int(folder.name) for folder in model.glob("[0-9]*"))


def address_of(process: subprocess.Popen[str], scheme: str) -> str:
    for line in process.stdout or ():
        if scheme in line:
            return line.split()[-1]
    raise RuntimeError(f"{process.args!r} ended before it printed its address")


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)


def say(text: str) -> None:
    print(text, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a new folder for the models, log and answers")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if run(keep or Path(scratch)) else 1)
