"""Runs each server recipe as its docstring says, and sends it requests."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from waiting import DEADLINE, LONG_DEADLINE

import servecore as sc

RECIPES = ["fastapi_workers", "litserve_workers", "ray_serve_batch"]


@dataclasses.dataclass
class Server:
    process: subprocess.Popen
    url: str
    cache: sc.Cache

    def ask(self, text):
        """Send one request on a new connection, which any worker may accept."""
        response = httpx.post(self.url, json={"text": text}, timeout=DEADLINE, trust_env=False)
        return response.raise_for_status().json()

    def ask_at_once(self, texts):
        with ThreadPoolExecutor(len(texts)) as pool:
            return list(pool.map(self.ask, texts))

    def wait_until_up(self):
        deadline = time.monotonic() + LONG_DEADLINE
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.HTTPError):
                return self.ask("Anyone there?")
            time.sleep(0.2)
        pytest.fail("the recipe did not start")


@pytest.fixture(scope="module")
def model(examples):
    from minilm import MiniLM

    return MiniLM()


@pytest.fixture(scope="module", params=RECIPES)
def server(request, examples, model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    name = f"test-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        stack.callback(sc.Cache.unlink, name)
        cache = stack.enter_context(sc.Cache("32MiB", policy="learned", shared=name))
        process = subprocess.Popen(
            [sys.executable, "-m", f"recipes.{request.param}"],
            cwd=examples,
            # `model` has downloaded the weights.
            env=os.environ | {"CACHE_NAME": name, "PORT": str(port), "HF_HUB_OFFLINE": "1"},
            start_new_session=True,
        )
        stack.callback(stop, process)
        server = Server(process, f"http://127.0.0.1:{port}/embed", cache)
        server.wait_until_up()
        yield server


def stop(process):
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(DEADLINE)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def test_one_worker_hits_what_another_computed(server, model):
    text = "Who computed this?"
    answers = [first := server.ask(text)]
    assert first["computed_by"] == first["served_by"]
    np.testing.assert_allclose(first["vector"], model.embed([text])[0], atol=1e-5)
    before, deadline = server.cache.stats(), time.monotonic() + LONG_DEADLINE
    while len({answer["served_by"] for answer in answers}) < 2:
        assert time.monotonic() < deadline, "one worker took every request"
        answers += server.ask_at_once([text] * 12)
    for answer in answers:
        assert (answer["vector"], answer["computed_by"]) == (first["vector"], first["served_by"])
    after = server.cache.stats()
    assert after.misses == before.misses
    assert after.hits > before.hits


def test_new_and_known_texts_together_each_get_their_own_vector(server, model):
    texts = [f"There are {count} birds on the wire." for count in range(12)]
    before = server.cache.stats().inserts
    server.ask_at_once(texts[::3])
    answers = server.ask_at_once(texts)
    np.testing.assert_allclose([a["vector"] for a in answers], model.embed(texts), atol=1e-5)
    assert server.cache.stats().inserts - before == len(texts)


def test_the_server_listens_only_on_loopback(server, listening_hosts):
    hosts = listening_hosts(server.process.pid)
    assert hosts
    assert all(host.is_loopback for host in hosts), hosts
