"""TLS, the bearer token, the metrics port and the access log."""

import contextlib
import http.client
import re
import ssl

import pytest
from certificates import write_certificate
from serving import HOST, Connection, Server, as_inputs
from tritonclient.http import InferenceServerClient
from waiting import DEADLINE, eventually

from servecore.cli import main

TOKEN = "SERVECORE_AUTH_TOKEN"
BEARER = {"Authorization": "Bearer s3cret"}


@pytest.fixture(scope="module")
def guarded(new_models, tmp_path_factory):
    models, token = new_models(), tmp_path_factory.mktemp("token") / "token"
    models.scaling("m", 2, config="")
    token.write_bytes(b"\xef\xbb\xbfs3cret\r\n")  # as Notepad saves it
    with Server(
        models.root, "--auth-token-file", token, "--metrics-port=0", "--access-log"
    ) as server:
        yield server


@pytest.mark.parametrize(
    "path",
    ["/v2", "/metrics", "/v2/models/m/ready", "/v2/models/m/infer", "/v2/health/live/../..", "/no"],
)
@pytest.mark.parametrize("header", [None, "Bearer s3cre", "Basic s3cret", "Bearer"])
def test_all_but_the_health_routes_need_the_token(guarded, as_json, path, header):
    body = as_json([1]) if path.endswith("infer") else None
    reply = guarded.ask(path, body, {"Authorization": header} if header else {})
    assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer")


def test_the_health_routes_are_open_and_the_token_opens_the_rest(guarded, x):
    client = guarded.client()
    assert client.is_server_live() and client.is_server_ready()
    assert guarded.ask("/v2/health/live", b"a body").status == 401
    answer = client.infer("m", as_inputs({"x": x}), headers=BEARER)
    assert answer.as_numpy("y").tolist() == list(2 * x)


def test_the_metrics_port_serves_nothing_else(guarded):
    port = int(re.search(r"Metrics on http://.*:(\d+)/metrics", guarded.stdout)[1])
    with contextlib.closing(Connection(HOST, port, timeout=DEADLINE)) as connection:
        assert b"nv_inference_count" in connection.ask("/metrics", None, BEARER).body
        assert connection.ask("/v2", None, BEARER).status == 404


def test_the_access_log_has_one_line_for_a_request_and_no_token(guarded):
    guarded.ask("/v2/models/logged%0A?q=1", None, BEARER)
    line = r"127\.0\.0\.1 GET '/v2/models/logged%0A\?q=1' 404 \d+ [\d.]+ ms\n"
    eventually(lambda: re.search(line, guarded.stderr))
    assert "s3cret" not in guarded.stderr + guarded.stdout


def test_https_with_client_certificates_in_workers(models, start, tmp_path, x):
    (cert, key), client_files = (write_certificate(tmp_path, name) for name in ("server", "client"))
    models.scaling("m", 2, config="")
    flags = (
        "--http-server-cert",
        cert,
        "--http-server-key",
        key,
        "--http-root-cert",
        client_files[0],
    )
    server = start(
        *flags,
        "--workers=2",
        "--allow-metrics=false",
        "--exit-timeout-secs=600",
        env={TOKEN: "s3cret"},
    )
    context = ssl.create_default_context(cafile=cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT

    def status(path, headers):
        connection = http.client.HTTPSConnection(
            HOST, server.port, timeout=DEADLINE, context=context
        )
        with contextlib.closing(connection):
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status

    with pytest.raises(OSError):
        status("/v2", BEARER)
    context.load_cert_chain(*client_files)
    assert [status("/v2", {}), status("/v2", BEARER), status("/metrics", BEARER)] == [401, 200, 404]
    options = {
        "ssl": True,
        "ssl_options": {"certfile": client_files[0], "keyfile": client_files[1], "ca_certs": cert},
    }
    with InferenceServerClient(server.address, network_timeout=DEADLINE, **options) as client:
        assert client.infer("m", as_inputs({"x": x}), headers=BEARER).as_numpy("y")[0] == 2 * x[0]
        assert server.stop() == 0  # which does not wait for that idle client


@pytest.mark.parametrize(
    ("flags", "token", "cause"),
    [
        ("", "", f"{TOKEN} must hold one token"),
        ("--auth-token-file=absent", None, "absent"),
        ("--http-server-key=k", None, "need --http-server-cert"),
        ("--http-server-cert=absent", None, "cannot use absent"),
        ("--header-timeout-secs=0", None, "more than 0"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_server(
    tmp_path, capsys, monkeypatch, flags, token, cause
):
    monkeypatch.delenv(TOKEN, raising=False) if token is None else monkeypatch.setenv(TOKEN, token)
    assert main(["serve", f"--model-repository={tmp_path}", "--http-port=0", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
