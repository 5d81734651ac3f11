"""A remote tier survives fork, spawn and pickling, and leaves nothing behind when it ends."""

import asyncio
import copy
import gc
import pickle
import textwrap
import threading

import pytest
from waiting import DEADLINE, eventually

import servecore as sc

PRELUDE = """
import asyncio, multiprocessing, os, signal, threading, time
import servecore as sc

DEADLINE = {deadline}

def open_cache(**settings):
    settings = {{"timeout": DEADLINE, "sync_seconds": 3600}} | settings
    remote = sc.Redis({url!r}, prefix={prefix!r}, **settings)
    return sc.Cache("4MiB", remote=remote, secret={secret!r})
"""


@pytest.fixture
def run_host(fleet, run_python):
    prelude = PRELUDE.format(
        url=fleet.server.url, prefix=fleet.prefix, secret=fleet.secret, deadline=DEADLINE
    )
    return lambda script: run_python(prelude + textwrap.dedent(script))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_copy_is_another_host_of_the_fleet(fleet, clone):
    fleet.put(cache := fleet.host(), "x", "answer")
    with clone(cache) as other:
        assert (len(other), fleet.get(other, "x")) == (0, "answer")


@pytest.mark.slow
def test_spawned_worker_shares_answers_and_exit_sends_what_is_queued(fleet, run_host):
    fleet.put(fleet.host(), "x", "answer")
    run_host("""
        def work(cache):
            cache.put(cache.key("y", model="m"), cache.get(cache.key("x", model="m")))
            cache.flush()

        if __name__ == "__main__":
            cache = open_cache()
            worker = multiprocessing.get_context("spawn").Process(target=work, args=(cache,))
            worker.start()
            worker.join()
            for n in range(500):
                cache.put(cache.key(n, model="m"), n)
    """)
    assert fleet.get(fleet.host(), "y") == "answer"
    assert len(fleet.names()) == 502


@pytest.mark.slow
def test_children_forked_under_load_never_get_each_others_replies(fleet, run_host):
    writer = fleet.host()
    for n in range(50):
        fleet.put(writer, n, -n)
    printed = run_host("""
        cache, stop, wrong = open_cache(), threading.Event(), []

        def read_all():
            cache.evict(1000)
            return all(cache.get(cache.key(n, model="m")) == -n for n in range(50))

        def read_async():
            cache.evict(1000)
            return asyncio.run(cache.aget_or_compute(cache.key(7, model="m"), lambda: 0)) == -7

        def churn():
            while not stop.is_set():
                cache.put(cache.key(os.urandom(8), model="noise"), 0)
                if not (read_all() and read_async()):
                    wrong.append(1)

        (thread := threading.Thread(target=churn)).start()
        for child in range(5):
            if not (pid := os.fork()):
                signal.alarm(DEADLINE)
                cache.put(cache.key(child, model="child"), "forked")
                is_right = read_all() and read_async() and cache.flush()
                cache.close()
                os._exit(not is_right)
            assert os.waitpid(pid, 0)[1] == 0
        stop.set()
        thread.join()
        print(wrong, cache.remote_stats().errors)
    """)
    assert printed == "[] 0"
    assert {fleet.get(writer, child, model="child") for child in range(5)} == {"forked"}


def test_forked_child_hears_of_invalidations(run_host):
    run_host("""
        cache = open_cache(sync_seconds=0.1)
        cache.put(cache.key("x", model="m"), "old")
        if not (pid := os.fork()):
            signal.alarm(DEADLINE)
            while cache.get(cache.key("x", model="m")):
                time.sleep(0.005)
            os._exit(0)
        cache.invalidate("m")
        assert os.waitpid(pid, 0)[1] == 0
    """)


@pytest.mark.parametrize("ending", ["closed", "collected", "collected in an outage"])
def test_ended_cache_leaves_no_thread_or_connection(start_fleet, ending):
    fleet, before = start_fleet(), set(threading.enumerate())

    def use():
        cache = sc.Cache("1MiB", remote=fleet.remote(), secret=fleet.secret)
        asyncio.run(cache.aget_or_compute(cache.key("x", model="m"), lambda: 1))
        assert cache.flush()
        if "outage" in ending:
            fleet.server.stop()
            assert fleet.get(cache, "y") is None
        return cache

    cache = use()
    if ending == "closed":
        cache.close()
    else:
        del cache
        gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)
    if "outage" not in ending:
        eventually(lambda: len(fleet.server.client.client_list()) == 1)


def test_refused_cache_starts_no_thread(fleet):
    before = set(threading.enumerate())
    with pytest.raises(PermissionError):
        fleet.host(password="unwanted")
    assert set(threading.enumerate()) <= before
