"""Passwords, TLS and URLs. A mistake raises at start-up, and no message shows a password."""

import logging
import traceback

import pytest
from redis_servers import certify
from waiting import eventually

import servecore as sc

PASSWORD = "hunter2-7531"


def shown(raised):
    return "".join(traceback.format_exception(raised.value))


def with_login(url, login):
    return url.replace("://", f"://{login}@")


def test_password_may_be_in_the_url_or_beside_it(start_fleet):
    fleet = start_fleet(password=PASSWORD)
    fleet.server.run("ACL", "SETUSER", "ann", "on", ">p/w@", f"~{fleet.prefix}:*", "+@all")
    hosts = [
        fleet.host(password=PASSWORD),
        fleet.host(with_login(fleet.server.url, f":{PASSWORD}")),
        fleet.host(with_login(fleet.server.url, "ann:p%2Fw%40")),
        fleet.host(f"unix://{fleet.server.socket}?password={PASSWORD}"),
    ]
    fleet.put(hosts[0], "x", "answer")
    assert [fleet.get(host, "x") for host in hosts] == ["answer"] * 4
    assert PASSWORD not in repr(hosts)
    assert "p%2F" not in repr(hosts)


@pytest.mark.parametrize(
    ("required", "given"), [("other", PASSWORD), (PASSWORD, None), (None, PASSWORD)]
)
def test_wrong_password_is_an_error_at_start_up(start_fleet, caplog, required, given):
    fleet = start_fleet(password=required)
    with pytest.raises(PermissionError, match=str(fleet.server.port)) as raised:
        fleet.host(password=given)
    assert PASSWORD not in shown(raised) + caplog.text


def test_user_without_access_to_the_keys_is_an_error_at_start_up(start_fleet):
    fleet = start_fleet()
    fleet.server.run("ACL", "SETUSER", "ann", "on", f">{PASSWORD}", "~other:*", "+@all")
    with pytest.raises(PermissionError, match="permission"):
        fleet.host(with_login(fleet.server.url, f"ann:{PASSWORD}"))


@pytest.mark.parametrize("repeats", [1, 20])
def test_server_that_quotes_the_password_is_not_quoted(start_fleet, caplog, repeats):
    fleet = start_fleet("--rename-command", "AUTH", "")
    with pytest.raises(PermissionError, match="AUTH") as raised:
        fleet.host(password=PASSWORD * repeats)
    assert PASSWORD not in shown(raised) + caplog.text


def test_password_that_changes_later_is_an_outage(start_fleet, caplog):
    caplog.set_level(logging.DEBUG, "servecore")
    fleet = start_fleet(password=PASSWORD)
    cache, client = fleet.polling_host(password=PASSWORD), fleet.server.client
    client.config_set("requirepass", "other")
    client.client_kill_filter(_type="normal")
    eventually(lambda: "is failing" in caplog.text)
    assert fleet.get(cache, "x") is None
    client.config_set("requirepass", PASSWORD)
    eventually(lambda: "has recovered" in caplog.text)
    assert PASSWORD not in caplog.text


def test_databases_are_separate_and_must_exist(fleet):
    fleet.put(fleet.host(f"{fleet.server.url}/1"), "x", "answer")
    assert fleet.get(fleet.host(), "x") is None
    assert fleet.get(fleet.host(f"{fleet.server.url}/1"), "x") == "answer"
    with pytest.raises(PermissionError, match="DB index"):
        fleet.host(f"{fleet.server.url}/99")


def test_tls_carries_answers(start_fleet, tmp_path):
    fleet = start_fleet(tls=(certificate := certify(tmp_path / "ours.pem")), password=PASSWORD)
    trusting = fleet.host(f"{fleet.server.url}?ssl_ca_certs={certificate}", password=PASSWORD)
    careless = fleet.host(f"{fleet.server.url}?ssl_cert_reqs=none", password=PASSWORD)
    fleet.put(trusting, "x", bytes(2_000_000))
    assert fleet.get(careless, "x") == bytes(2_000_000)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # redis-py 5 drops its socket unclosed
@pytest.mark.parametrize(
    ("address", "trusted", "reason"),
    [
        ("127.0.0.1", "other.pem", "certificate"),
        ("127.0.0.2", "ours.pem", "certificate"),
        ("127.0.0.1", "missing.pem", "No such file"),
    ],
)
def test_bad_certificate_is_an_error_at_start_up(start_fleet, tmp_path, address, trusted, reason):
    certify(tmp_path / "other.pem")
    fleet = start_fleet(tls=certify(tmp_path / "ours.pem", address))
    with pytest.raises(PermissionError, match=reason):
        fleet.host(f"{fleet.server.url}?ssl_ca_certs={tmp_path / trusted}")


@pytest.mark.parametrize(
    "url",
    [
        "http://:{}@127.0.0.1",
        "redis://:{}",
        "redis://:{}/x@127.0.0.1",
        "redis://ann:7531/{}@127.0.0.1",
        "redis://ann:7531#{}@127.0.0.1",
        "redis://ann:7531?{}@127.0.0.1",
        "redis://:{}@127.0.0.1?decode_responses=true",
        "redis://:{}@127.0.0.1?ssl_ca_certs=x",
    ],
)
def test_bad_url_raises_without_being_quoted(url):
    with pytest.raises(ValueError, match="the URL must be") as raised:
        sc.Redis(url.format(PASSWORD))
    assert "7531" not in shown(raised)


@pytest.mark.parametrize(
    "setting",
    [
        {"timeout": 0},
        {"sync_seconds": float("nan")},
        {"max_ttl": -1},
        {"queue_size": "lots"},
        {"prefix": b"bytes"},
        {"password": b"bytes"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_bad_setting_is_named(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        sc.Redis("redis://127.0.0.1", **setting)


def test_remote_must_be_a_redis_and_excludes_a_device(fleet):
    with pytest.raises(TypeError, match=r"servecore\.Redis"):
        sc.Cache("1MiB", remote=fleet.server.url, secret=fleet.secret)
    with pytest.raises(ValueError, match="device="):
        sc.Cache("1MiB", device="cuda:0", remote=fleet.remote(), secret=fleet.secret)


@pytest.mark.slow
def test_redis_py_is_needed_only_for_a_remote_tier(run_python):
    printed = run_python("""
        import sys
        import servecore as sc

        sc.Cache("1MiB").flush()
        assert "redis" not in sys.modules
        sys.modules["redis"] = None
        try:
            sc.Redis("redis://127.0.0.1")
        except ImportError as error:
            print(error)
    """)
    assert "servecore[redis]" in printed
