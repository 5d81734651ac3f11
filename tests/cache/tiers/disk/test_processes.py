"""Real processes on one folder: at once, forked, exiting and killed."""

import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
import uuid
import warnings
from pathlib import Path

import numpy as np
import pytest
from children import Fork, isolated
from disk_caches import NEVER, assert_consistent, bytes_in, fill, found, open_cache, vector
from segments import put
from waiting import DEADLINE, eventually

import servecore as sc
from servecore.cache.tiers.disk import database, locks, storage
from servecore.cache.tiers.disk.folder import Folder


def write_then_read(index, folder, shared):
    yield
    with open_cache(folder, shared=shared) as cache:
        yield fill(cache, range(index * 400, index * 400 + 400))
        return len(found(cache, range(1600))), cache.stats().errors


def test_processes_that_start_together_share_one_folder(folder, children):
    name = f"test-{uuid.uuid4().hex}"
    started = [
        children.start(write_then_read, i, folder, name if i % 2 else None) for i in range(4)
    ]
    try:
        for expected in (None, True, (1600, 0)):
            assert [child.get() for child in started] == [expected] * 4
            for child in started if expected != (1600, 0) else ():
                child.go()
    finally:
        sc.Cache.unlink(name)
    assert_consistent(folder)


@pytest.mark.parametrize("ending", ["", "sys.exit(0)", "cache.close(); os._exit(0)"])
def test_a_normal_exit_writes_what_is_left(start, folder, run_python, ending):
    run_python(
        f"""
        import os, sys, numpy as np, servecore as sc
        cache = sc.Cache("1MiB", disk=sc.Disk(sys.argv[1], size="64MiB"))
        for n in range(2000):
            cache.put(cache.key(n, model="m"), np.arange(384, dtype=np.int32) + n)
        {ending}
        """,
        folder,
    )
    assert len(found(start(), range(2000))) == 2000


@isolated
def test_forked_workers_write_what_is_left_when_they_end(folder):
    warnings.simplefilter("ignore", DeprecationWarning)  # for forking a process that has threads
    with open_cache(folder) as cache:
        assert fill(cache, [0])

        def work(first):
            assert found(cache, [0]) == [0]
            for number in range(first, first + 300):
                put(cache, number, vector(number))

        workers = [
            multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in (1, 301)
        ]
        for worker in workers:
            worker.start()
        assert [worker.join() or worker.exitcode for worker in workers] == [0, 0]
        assert len(found(cache, range(601))) == 601


@isolated
def test_a_child_goes_on_after_its_parent_has_closed_the_database(folder):
    warnings.simplefilter("ignore", DeprecationWarning)
    cache, (reader, writer) = open_cache(folder), os.pipe()
    assert fill(cache, [0])

    def work():
        assert fill(cache, [1])
        os.read(reader, 1)
        return fill(cache, [2])

    child = Fork(work)
    eventually(lambda: found(cache, [1]))
    cache.close()  # if it took itself for the last user, it would delete the child's WAL
    os.write(writer, b".")
    assert child.result()
    with open_cache(folder) as later:
        assert found(later, range(3)) == [0, 1, 2]


@isolated
def test_a_fork_finds_no_file_of_the_database_open(folder):
    def open_files():
        return [fd for fd in Path("/proc/self/fd").iterdir() if fd.resolve().parent == folder]

    with open_cache(folder, sync_seconds=NEVER) as cache:
        assert fill(cache, range(500)) and found(cache, [0]) and open_files()
        database._before_fork()
        inherited = open_files()
        database._after_fork()
    assert inherited == []


def put_and_wait(folder):
    cache = open_cache(folder)
    for number in range(500):
        put(cache, number, vector(number))
    yield


def test_writes_reach_the_disk_without_a_flush(start, folder, children):
    children.start(put_and_wait, folder).get()
    cache = start()
    eventually(lambda: cache.disk_stats().entries == 500)


def churn(folder, generation):
    """Each generation's answers differ. Opening the folder is part of what may be killed."""
    yield
    rng, cache = random.Random(generation), open_cache(folder, size="2MiB")
    while True:
        number = rng.randrange(3000)
        cache.get_or_compute(cache.key(number, model="m"), lambda: vector(number))  # noqa: B023
        put(cache, number % 20, generation, model="changing")
        if number < 5:
            cache.invalidate("m", number) if number % 2 else cache.delete(cache.key(9, model="m"))


@pytest.mark.parametrize("kills", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_kills_at_any_moment_leave_a_sound_cache(folder, children, warnings_logged, kills):
    rng = random.Random(kills)
    for generation in range(kills):
        pair = [children.start(churn, folder, generation) for _ in range(2)]
        for child in pair:
            child.get()
        for child in pair:
            child.go()
        for child in pair:
            time.sleep(rng.random() * rng.choice([0.03, 0.2]))
            child.kill()
        with open_cache(folder, size="2MiB") as cache:
            found(cache, range(3000))
            answers = [cache.get(cache.key(n, model="changing"), generation) for n in range(20)]
            assert np.all(np.array(answers) == generation)
            cache.invalidate("changing")
            assert cache.stats().errors == 0 and fill(cache, [1])
        assert bytes_in(folder) <= 2 << 20
        assert_consistent(folder)
    assert warnings_logged() == []


SCRIPT = """
import multiprocessing, os, sys, servecore as sc
cache = sc.Cache("1MiB", disk=sc.Disk(os.environ["FOLDER"], size="8MiB"))

@cache.memoize(version=1)
def predict(x):
    return x * FACTOR

predict(os.getpid())

def work(first):
    for x in range(first, first + 50):
        predict(x)

if __name__ == "__main__":
    for index, method in enumerate(sys.argv[1:]):
        worker = multiprocessing.get_context(method).Process(target=work, args=[-100 * (index + 1)])
        worker.start()
        worker.join()
        work(-100 * (index + 1))
    print(predict(-1), predict.cache_info().hits)
"""


@pytest.fixture
def run_script(tmp_path, folder):
    def run_script(name, factor, *arguments):
        (path := tmp_path / name).write_text(SCRIPT.replace("FACTOR", str(factor)))
        command, environment = (
            [sys.executable, path, *arguments],
            os.environ | {"FOLDER": str(folder)},
        )
        return subprocess.check_output(
            command, env=environment, text=True, timeout=DEADLINE
        ).strip()

    return run_script


def test_two_scripts_do_not_share_a_function_of_the_same_name(run_script):
    runs = [("a.py", 2), ("b.py", 3), ("a.py", 2)]
    assert [run_script(*each) for each in runs] == ["-2 0", "-3 0", "-2 1"]


def test_a_script_finds_what_its_workers_computed(run_script):
    assert run_script("a.py", 2, "spawn", "forkserver") == "-2 100"


def open_and_close(folder):
    with open_cache(folder) as cache:
        return found(cache, [1, 2])


def test_copying_the_folder_does_not_part_a_process_from_the_others(start, folder, children):
    """Closing a file drops all of a process's POSIX locks on it."""
    cache = start()
    assert fill(cache, [1])
    shutil.copytree(folder, folder.with_name("backup"))
    assert children.start(open_and_close, folder).get() == [1]
    assert fill(cache, [2])
    assert children.start(open_and_close, folder).get() == [1, 2]


def test_a_writer_waits_for_as_long_as_others_make_progress(start, folder, monkeypatch, threads):
    cache, lock = start(), Folder(str(folder)).lock
    assert fill(cache, [0])
    monkeypatch.setattr(storage, "LOCK_SECONDS", 0.01)
    monkeypatch.setattr(locks.WriterLock, "_written_at", lambda self: time.monotonic_ns())
    with lock.held(DEADLINE):
        calls = [threads.start(fill, cache, [1]), threads.start(cache.invalidate, "n")]
        time.sleep(0.1)
    assert [call.result() for call in calls] == [True, None]
