"""In a forked child, a request that needs one of the parent's threads is refused."""

import asyncio
import os
import signal

import numpy as np
import pytest
from waiting import DEADLINE

import servecore as sc

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

INPUTS = {"x": np.ones(1, np.float32)}
ANSWERED, REFUSED, FAILED = range(3)

ASYNC_MODEL = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    async def execute(self, requests):
        return [pb.InferenceResponse(requests[0].inputs())]
"""


def in_child(request):
    if (child := os.fork()) == 0:
        outcome = FAILED
        try:
            signal.alarm(DEADLINE)
            request()
            outcome = ANSWERED
        except sc.ModelUnavailable as error:
            outcome = REFUSED if "fork" in str(error) else FAILED
        finally:
            os._exit(outcome)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_request_that_runs_on_its_callers_thread_is_answered(serve_spied):
    repo = serve_spied()
    assert in_child(lambda: repo.infer("m", INPUTS)) == ANSWERED


def test_request_under_a_host_policy_is_refused(serve_spied):
    repo = serve_spied(host_policies={"cpu": {"cpu_cores": min(os.sched_getaffinity(0))}})
    assert in_child(lambda: repo.infer("m", INPUTS)) == REFUSED


def test_ainfer_answers_only_hits(serve_spied, cache):
    repo = serve_spied("response_cache { enable: true }", cache=cache)
    asyncio.run(repo.ainfer("m", INPUTS))
    assert in_child(lambda: asyncio.run(repo.ainfer("m", INPUTS))) == ANSWERED
    assert in_child(lambda: asyncio.run(repo.ainfer("m", {"x": 2 * INPUTS["x"]}))) == REFUSED


def test_request_to_an_async_model_is_refused(folder):
    folder.write("m/1/model.py", ASYNC_MODEL)
    repo = folder.open()
    repo.infer("m", INPUTS)
    assert in_child(lambda: repo.infer("m", INPUTS)) == REFUSED


def test_request_for_an_instance_that_the_parent_was_using_is_refused(serve_spied, probe, threads):
    repo, pause = serve_spied(), probe.pause_at("infer m/1")
    running = threads.start(repo.infer, "m", INPUTS)
    pause.wait_until_reached()
    assert in_child(lambda: repo.infer("m", INPUTS)) == REFUSED
    pause.resume()
    running.result()
