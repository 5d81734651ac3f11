"""A fleet of caches on a real server. A private cache stands for a host."""

import contextlib
import logging
import threading
import uuid

import pytest
import redis
from redis_servers import Link, Server
from waiting import DEADLINE, eventually

import servecore as sc

SECRET = b"sixteen byte key"


class Fleet:
    """Makes hosts that share a remote tier. Each fleet has its own prefix, to share a server."""

    secret = SECRET

    def __init__(self, server, stack):
        self.server, self.prefix, self._stack = server, uuid.uuid4().hex, stack

    def remote(self, url=None, **settings):
        """By default the tier neither times out nor polls, however slow the machine is."""
        defaults = {"timeout": DEADLINE, "sync_seconds": 3600, "prefix": self.prefix}
        return sc.Redis(url or self.server.url, **defaults | settings)

    def host(self, url=None, *, size="4MiB", secret=SECRET, ttl=None, shared=None, **settings):
        remote = self.remote(url, **settings)
        cache = sc.Cache(size, ttl=ttl, shared=shared, remote=remote, secret=secret)
        return self._stack.enter_context(cache)

    def polling_host(self, url=None, **options):
        cache = self.host(url, **{"sync_seconds": 0.1} | options)
        self.wait_until_connected(cache)
        return cache

    def link(self):
        return self._stack.enter_context(Link(self.server))

    def names(self, server=None):
        """The keys of the fleet's values."""
        names = (server or self.server).client.keys(f"{self.prefix}:*")
        return [name for name in names if b":epochs" not in name]

    def invalidations_key(self):
        nodes = getattr(self.server, "nodes", [self.server])
        (name,) = [name for node in nodes for name in node.client.keys(f"{self.prefix}:*:epochs")]
        return name

    @staticmethod
    def put(cache, request, response, *, ttl=None, **identity):
        """Store a response here and on the server."""
        cache.flush()
        cache.put(cache.key(request, **{"model": "m"} | identity), response, ttl=ttl)
        assert cache.flush()

    @staticmethod
    def get(cache, request, **identity):
        return cache.get(cache.key(request, **{"model": "m"} | identity))

    def wait_for(self, cache, request, response, **identity):
        eventually(lambda: self.get(cache, request, **identity) == response)

    def wait_until_sharing(self, writer, reader):
        def is_sharing():
            writer.put(writer.key(request := uuid.uuid4().hex, model="probe"), "here")
            writer.flush()
            return self.get(reader, request, model="probe") == "here"

        eventually(is_sharing)

    @staticmethod
    def wait_until_connected(cache, connected=True):
        eventually(lambda: cache.remote_stats().connected is connected)


@pytest.fixture(scope="package")
def server():
    with Server() as server:
        yield server


@pytest.fixture
def fleet_on(caplog):
    """Make a fleet on a given server. The test fails if a background thread logs an error."""
    with contextlib.ExitStack() as stack:
        yield lambda server: Fleet(server, stack)
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
def fleet(server, fleet_on):
    return fleet_on(server)


@pytest.fixture
def start_fleet(fleet_on):
    """Make a fleet on a server of its own, which the test may harm."""

    def start_fleet(*options, **settings):
        fleet = fleet_on(Server(*options, **settings))
        fleet._stack.enter_context(fleet.server)
        return fleet

    return start_fleet


@pytest.fixture
def round_trips(monkeypatch):
    """The port of each request that the test's own thread has sent to a server."""
    ports, send = [], redis.Connection.send_packed_command

    def counting(self, *args, **kwargs):
        if threading.current_thread() is threading.main_thread():
            ports.append(self.port)
        return send(self, *args, **kwargs)

    monkeypatch.setattr(redis.Connection, "send_packed_command", counting)
    return ports
