"""`create_app` inside someone else's application."""

import asyncio
import json
import socket
import zlib

import numpy as np
import pytest
import uvicorn
from fastapi import FastAPI
from serving import HOST, as_inputs
from starlette.middleware.cors import CORSMiddleware
from tritonclient.http import InferenceServerClient
from waiting import DEADLINE, eventually

import servecore as sc
from servecore.serve import create_app
from servecore.serve.http import bodies


@pytest.fixture
def repo(models, cache):
    models.scaling("double", 2)
    with sc.Repository(models.root, cache=cache) as repo:
        yield repo


def post(app, path, pieces, headers=()):
    """Call an app. A piece that is None never comes."""
    scope = {"type": "http", "method": "POST", "path": path, "headers": list(headers)}
    unsent, sent = list(pieces), []

    async def receive():
        await asyncio.sleep(DEADLINE if unsent[0] is None else 0)
        return {"type": "http.request", "body": unsent.pop(0), "more_body": bool(unsent)}

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, receive, send))
    return sent[0]["status"], dict(sent[0]["headers"]), json.loads(sent[1]["body"])


def test_mounted_in_fastapi_it_serves_tritons_client(repo, threads, x):
    app = FastAPI()
    app.mount("/triton", create_app(repo))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio", ws="none"))
    with socket.create_server((HOST, 0)) as listener:
        url = f"{HOST}:{listener.getsockname()[1]}/triton"
        running = threads.start(server.run, [listener])
        try:
            eventually(lambda: server.started)
            with InferenceServerClient(url) as client:
                assert client.is_server_ready()
                assert client.get_model_metadata("double")["versions"] == ["1"]
                result = client.infer("double", as_inputs({"x": x}))
        finally:
            server.should_exit = True
            running.result()
    assert result.as_numpy("y").tolist() == list(2 * x)
    assert repo.infer("double", {"x": x}).cached


def test_inference_passes_through_middleware(repo, as_json):
    app = create_app(repo)
    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    body, origin = json.dumps(as_json([4])).encode(), (b"origin", b"http://localhost")
    status, headers, answer = post(app, "/v2/models/double/versions/1/infer", [body], [origin])
    assert (status, answer["outputs"][0]["data"]) == (200, [8])
    assert headers[b"access-control-allow-origin"] == b"*"


@pytest.mark.parametrize("path", ["/v2/models/double/infer", "/v2/repository/index"])
def test_a_body_shorter_than_declared_is_not_awaited_for_ever(repo, monkeypatch, path):
    monkeypatch.setattr(bodies, "READ_TIMEOUT_SECONDS", 0.2)
    declared = b"content-length", b"100"
    status, headers, answer = post(create_app(repo), path, [b"{}", None], [declared])
    assert (status, headers[b"connection"]) == (408, b"close")
    assert "but Content-Length is 100" in answer["error"]


def test_a_body_that_decompresses_in_many_pieces_is_whole(repo, as_json):
    text = json.dumps(as_json([4])).encode()
    padded = text[:-1] + b" " * (3 << 20) + text[-1:]
    for level in (0, 9):
        body, coding = zlib.compress(padded, level), (b"content-encoding", b"deflate")
        answer = post(create_app(repo), "/v2/models/double/infer", [body], [coding])[2]
        assert answer["outputs"][0]["data"] == [8]


def test_a_stopped_repository_refuses_requests(repo, as_json):
    repo.stop()
    body = json.dumps(as_json([4])).encode()
    status, _, answer = post(create_app(repo), "/v2/models/double/infer", [body])
    assert status == 503 and "stopping" in answer["error"]


def test_bad_arguments_raise_at_once(repo):
    with pytest.raises(TypeError, match="Repository, not str"):
        create_app("models")
    with pytest.raises(ValueError, match="max_body"):
        create_app(repo, max_body="plenty")
    with pytest.raises(ValueError, match="max_queue"):
        create_app(repo, max_queue=0)


def test_a_mounted_app_drops_a_request_whose_client_has_gone(repo, as_json, gate, threads):
    busy = threads.start(repo.infer, "double", {"x": np.float32([0])}, parameters=gate.parameters)
    gate.wait_until_reached()
    scope = {"type": "http", "method": "POST", "path": "/v2/models/double/infer", "headers": []}
    body = {"type": "http.request", "body": json.dumps(as_json([4])).encode()}
    messages, sent = [{"type": "http.disconnect"}, body], []

    async def receive():
        return messages.pop()

    asyncio.run(create_app(repo)(scope, receive, sent.append))
    gate.open()
    busy.result()
    stats = repo.stats()["double", 1]
    assert (sent, stats.executions, stats.failures["CANCELED"]) == ([], 1, 1)
