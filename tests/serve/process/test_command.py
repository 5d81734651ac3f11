"""The flags of `servecore serve`, and how it starts and stops."""

import contextlib
import signal
import socket

import pytest
from serving import HOST
from waiting import DEADLINE, eventually

from servecore.cli import main

INFER = "/v2/models/m/infer"
SECRET = "SERVECORE_CACHE_SECRET"


def is_refusing(server):
    try:
        socket.create_connection((server.host, server.port)).close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--workers=2 --model-control-mode=explicit", "would reach only one worker"),
        ("--load-model=m", "needs --model-control-mode=explicit"),
        ("--model-repository=other", "No such file or directory"),
        ("--cache-config=local", "a name, a comma, and then SETTING=VALUE"),
        ("--cache-config=local,size=lots", "--cache-config local,size must be"),
        ("--cache-config=local,size=1MiB,policy=lfu", "policy must be lru or learned"),
        ("--cache-config=local,ttl=5", "needs size=N"),
        ("--cache-config=tape,size=1GiB", "local, disk or redis, not 'tape'"),
        ("--cache-config=disk,size=1GiB", "disk needs path=DIR and size=N"),
        ("--cache-config=disk,path=x,size=1kB", "size must be from 1MiB"),
        (f"--cache-config=redis,host={HOST},port=1", f"needs {SECRET}"),
        ("--cache-config=redis,password=hunter2,hunter2=x", "redis takes host, port"),
        ("--backend-config=threads=2", "a name, a comma"),
        ("--exit-timeout-secs=-1", "0 or more"),
        ("--http-max-input-size=big", "--http-max-input-size must be"),
    ],
)
def test_flags_that_cannot_work_are_refused_by_name(tmp_path, capsys, monkeypatch, flags, cause):
    monkeypatch.delenv(SECRET, raising=False)
    assert main(["serve", f"--model-repository={tmp_path}", "--http-port=0", *flags.split()]) == 1
    printed = capsys.readouterr().err
    assert cause in printed and "hunter2" not in printed


@pytest.mark.parametrize("flag", ["--workers=0", "--http-port=70000", "--strict-readiness=maybe"])
def test_a_bad_value_is_a_usage_error(tmp_path, capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", f"--model-repository={tmp_path}", flag])
    assert f"argument {flag.partition('=')[0]}: expected" in capsys.readouterr().err


def test_a_taken_port_is_named(tmp_path, capsys):
    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", f"--model-repository={tmp_path}", f"--http-port={port}"]) == 1
    assert f"cannot listen on {HOST} port {port}" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [1, 2])
def test_a_model_that_fails_at_start_up_ends_the_server(models, start, workers):
    models.broken("broken")
    server = start("--workers", workers, wait=False)
    assert server.wait() == 1
    assert "no weights" in server.stderr and "--exit-on-error=false" in server.stderr
    assert server.stdout == ""


@pytest.mark.parametrize(("flags", "ready"), [((), False), (("--strict-readiness=false",), True)])
def test_without_exit_on_error_the_others_are_served(models, start, as_json, flags, ready):
    models.broken("broken \udcff")
    models.scaling("m", 2, config="")
    server = start("--exit-on-error=false", *flags, env={"PYTHONIOENCODING": "utf-8:strict"})
    (row,) = [line for line in server.stdout.splitlines() if line.startswith("broken")]
    assert "UNAVAILABLE" in row and "no weights" in row
    assert server.ask(INFER, as_json([1])).status == 200
    assert server.client().is_server_ready() is ready


def test_polling_follows_the_disk(models, start, as_json):
    models.scaling("m", 2)
    flags = "--model-control-mode=poll", "--repository-poll-secs=0.02"
    server = start(*flags, "--cache-config=local,size=1MiB", "--model-load-thread-count=1")

    def answer():
        return server.ask(INFER, as_json([1])).json()["outputs"][0]["data"]

    assert answer() == [2]
    models.scaling("m", 3, version=2)
    eventually(lambda: answer() == [3])


def test_a_star_loads_everything_and_a_backends_settings_reach_it(models, start):
    models.scaling("m", 2, config="")
    flags = "--model-control-mode=explicit", "--load-model=*"
    server = start(*flags, "--backend-config=python,no_such_setting=1", "--exit-on-error=0")
    (row,) = server.client().get_model_repository_index()
    assert (row["name"], row["state"]) == ("m", "UNAVAILABLE")
    assert "no_such_setting" in row["reason"]


def test_a_restarted_server_answers_from_its_disk(models, start, as_json, tmp_path):
    vouched = 'parameters { key: "servecore.depends_on" value { string_value: "" } }'
    models.scaling("m", 2, config=f"response_cache {{ enable: true }} {vouched}")
    flag, replies = f"--cache-config=disk,path={tmp_path / 'a,b'},size=8MiB", []
    for workers in (2, 1):
        server = start(flag, "--cache-config=local,size=1MiB", f"--workers={workers}")
        replies.append(server.ask(INFER, as_json([1])).json())
        server.process.terminate()
        assert server.process.wait(DEADLINE) == 0
    assert [reply["parameters"]["cached"] for reply in replies] == [False, True]
    assert replies[0]["outputs"] == replies[1]["outputs"]


def test_servers_with_one_redis_and_secret_share_answers(models, start, stack, as_json):
    from redis_servers import Server as RedisServer

    redis = stack.enter_context(RedisServer(password="p@ss/word"))
    models.scaling("m", 2)
    flag = f"--cache-config=redis,host={HOST},port={redis.port},password=p@ss/word"
    options = {"env": {SECRET: "s" * 32}, "wait": False}
    first, second = (start(flag, "--cache-config=local,size=1MiB", **options) for _ in range(2))
    for server in (first, second):
        server.wait_until_serving()
    numbers = iter(range(10**6))

    def one_finds_what_the_other_computed():
        """A lookup that a busy machine makes late is a miss, so this may take another try."""
        body, keys = as_json([next(numbers)]), redis.client.dbsize()
        computed = first.ask(INFER, body).json()
        with contextlib.suppress(AssertionError):
            eventually(lambda: redis.client.dbsize() > keys, 1)
        found = second.ask(INFER, body).json()
        assert found["outputs"] == computed["outputs"]
        return found["parameters"]["cached"]

    eventually(one_finds_what_the_other_computed)


@pytest.mark.parametrize(
    ("workers", "number"), [(1, signal.SIGTERM), (1, signal.SIGINT), (2, signal.SIGTERM)]
)
def test_a_signal_finishes_accepted_requests_and_refuses_new_ones(
    models, start, as_json, gate, workers, number
):
    models.scaling("m", 2, config="")
    server = start("--workers", workers, "--exit-timeout-secs=120")
    idle = server.connect()
    idle.ask("/v2")
    running = server.connect().begin(INFER, as_json([1], **gate.parameters))
    gate.wait_until_reached()
    server.process.send_signal(number)
    eventually(lambda: is_refusing(server))
    assert idle.sock.recv(1) == b""
    assert server.process.poll() is None
    gate.open()
    assert running.reply().json()["outputs"][0]["data"] == [2]
    assert (server.wait(), server.stderr.count("Traceback")) == (0, 0)


def test_a_request_that_outlasts_the_exit_timeout_is_given_up(models, start, as_json, gate):
    models.scaling("m", 2, config="")
    server = start("--exit-timeout-secs=0.1")
    running = server.connect().begin(INFER, as_json([1], **gate.parameters))
    gate.wait_until_reached()
    assert server.stop() == 1
    assert "'m' version 1 has 1 in flight" in server.stderr
    assert running.reply().status >= 500


def test_models_are_finalised_even_with_no_time_for_requests(models, start, tmp_path):
    finalize = f"lambda self: (time.sleep(0.1), Path({str(tmp_path)!r}, 'closed').touch())"
    models.write("m", f"{models.source(2)}\nTritonPythonModel.finalize = {finalize}", "")
    assert start("--exit-timeout-secs=0").stop() == 0
    assert (tmp_path / "closed").exists()
