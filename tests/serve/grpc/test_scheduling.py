"""Deadlines, cancellation, priorities and streams, while a model is busy."""

import numpy as np
import pytest
from grpc_serving import Results, as_inputs, was_cached
from tritonclient.grpc.service_pb2 import ModelInferRequest
from waiting import DEADLINE, eventually


def begin(client, model, x, **options):
    results = Results()
    results.call = client.async_infer(model, as_inputs(x=x), results, **options)
    return results


def executions(client):
    return client.get_inference_statistics("queued").model_stats[0].execution_count


@pytest.fixture
def occupy(client, gate, x):
    def occupy(model, x=x):
        results = begin(client, model, x, parameters=gate.parameters)
        gate.wait_until_reached()
        return results

    return occupy


@pytest.fixture
def stream(server):
    """A client whose stream is open, and the stream's results."""
    client, results = server.grpc_client(), Results()
    client.start_stream(results)
    yield client, results
    client.stop_stream(cancel_requests=True)


@pytest.mark.parametrize("how", ["cancel", "deadline", "stream"])
def test_a_request_whose_client_gives_up_does_not_run(server, client, stream, occupy, gate, x, how):
    before, busy = executions(client), occupy("queued")
    if how == "deadline":
        error = begin(client, "queued", -x, client_timeout=0.2).next()
        assert error.status() == "StatusCode.DEADLINE_EXCEEDED"
        assert client.is_server_live()  # on the same connection, so the request has arrived
    elif how == "cancel":
        leaving = begin(client, "queued", -x)
        eventually(lambda: server.pending("queued") == 1)
        leaving.call.cancel()
    else:
        for k in (2, 3):
            stream[0].async_stream_infer("queued", as_inputs(x=k * x))
        eventually(lambda: server.pending("queued") == 2)
        stream[0].stop_stream(cancel_requests=True)
    eventually(lambda: server.pending("queued") == 0)
    gate.open()
    assert busy.next().as_numpy("y").tolist() == list(2 * x)
    client.infer("queued", as_inputs(x=x))
    assert executions(client) == before + 2
    assert "never" not in server.stderr  # awaited, or retrieved


def test_the_timeout_parameter_refuses_a_request_that_waits(client, occupy, gate, x):
    busy = occupy("queued")
    error = begin(client, "queued", x, timeout=10_000).next()
    assert (error.status(), "timeout expired" in str(error)) == ("StatusCode.UNAVAILABLE", True)
    gate.open()
    busy.next()


def test_the_priority_parameter_passes_the_queue(server, client, occupy, gate, tmp_path, x):
    occupy("ranked")
    (tmp_path / "closed").touch()
    slow = begin(client, "ranked", x, parameters={"gate": str(tmp_path)})
    eventually(lambda: server.pending("ranked") == 1)
    urgent = begin(client, "ranked", x, priority=1)
    eventually(lambda: server.pending("ranked") == 2)
    gate.open()
    assert urgent.next().as_numpy("y").tolist() == list(2 * x)
    (tmp_path / "closed").unlink()
    assert slow.next().as_numpy("y").tolist() == list(2 * x)


def test_large_requests_past_the_bytes_in_flight_are_refused(client, occupy, gate, x):
    large = np.ones(150_000, np.float32)
    busy = occupy("queued", large)
    error = begin(client, "double", large).next()
    assert (error.status(), "in flight" in str(error)) == ("StatusCode.UNAVAILABLE", True)
    assert begin(client, "double", x).next().as_numpy("y").tolist() == list(2 * x)
    gate.open()
    busy.next()
    assert (client.infer("double", as_inputs(x=large)).as_numpy("y") == 2).all()


def test_a_stream_runs_its_requests_at_once_and_answers_in_order(server, stream, gate, x):
    client, results = stream
    client.async_stream_infer("queued", as_inputs(x=x), request_id="a", parameters=gate.parameters)
    client.async_stream_infer("absent", as_inputs(x=x))
    client.async_stream_infer("double", as_inputs(x=x), enable_empty_final_response=True)
    client.async_stream_infer("queued", as_inputs(x=-x), request_id="d")
    eventually(lambda: gate.arrivals() and server.pending("queued") == 1)
    gate.open()
    first, error, third, last = (results.next() for _ in range(4))
    assert (first.get_response().id, last.get_response().id) == ("a", "d")
    assert "absent" in error.message()
    assert third.as_numpy("y").tolist() == list(2 * x)
    assert third.get_response().parameters["triton_final_response"].bool_param
    assert was_cached(client.infer("double", as_inputs(x=x)))


@pytest.mark.parametrize("size", [1, 100_000], ids=["requests", "bytes"])
def test_a_stream_that_is_past_a_limit_waits_and_is_not_refused(stream, x, size):
    client, results = stream
    for k in range(12):
        client.async_stream_infer("double", as_inputs(x=np.resize(x, size) * k))
    assert [results.next().as_numpy("y")[0] for _ in range(12)] == [2 * k * x[0] for k in range(12)]


def test_a_streams_error_has_the_id_of_its_request(stub):
    requests = [ModelInferRequest(model_name="absent", id="7")]
    (response,) = stub.ModelStreamInfer(iter(requests), timeout=DEADLINE)
    assert ("absent" in response.error_message, response.infer_response.id) == (True, "7")


@pytest.mark.parametrize(
    ("size", "headers", "status"),
    [(1, {"triton_grpc_error": "true"}, "NOT_FOUND"), (2**20, None, "RESOURCE_EXHAUSTED")],
)
def test_a_stream_ends_on_an_error_if_asked_or_if_a_message_is_too_large(
    server, size, headers, status
):
    client, results = server.grpc_client(), Results()
    client.start_stream(results, headers=headers)
    client.async_stream_infer("absent", as_inputs(x=np.zeros(size, np.uint8)))
    assert results.next().status() == f"StatusCode.{status}"
