"""Real processes for tests. Every wait has a deadline, and no process outlives its test."""

import contextlib
import functools
import inspect
import multiprocessing
import os
import runpy
import select
import signal
import time
import traceback
import warnings

import pytest
from waiting import DEADLINE

_light = multiprocessing.get_context("forkserver")
_light.set_forkserver_preload(["asyncio", "numpy.ma", "pytest", "servecore"])


def isolated(test):
    """Run a test in a process that has loaded no framework, and so is safe and quick to fork."""

    @functools.wraps(test)
    def run(**arguments):
        reader, writer = _light.Pipe(duplex=False)
        where = inspect.getfile(test), test.__name__
        process = _light.Process(target=_run_isolated, args=(writer, *where, arguments))
        process.start()
        writer.close()
        try:
            _receive(reader, 3 * DEADLINE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join(DEADLINE)
            reader.close()

    return run


def _run_isolated(writer, path, name, arguments):
    os.setsid()
    warnings.simplefilter("error")
    _report(writer, lambda: runpy.run_path(path)[name].__wrapped__(**arguments))


def _report(writer, function):
    try:
        writer.send((function(), None))
    except BaseException as error:
        failure = traceback.TracebackException.from_exception(error, capture_locals=True)
        writer.send((None, "".join(failure.format())))


def _receive(reader, seconds):
    assert reader.poll(seconds), "a process hangs"
    try:
        result, failure = reader.recv()
    except EOFError:
        result, failure = None, "a process died before it answered"
    if failure:
        pytest.fail(failure, pytrace=False)
    return result


class Child:
    """A call in a forked process, which ends without any cleaning up."""

    def __init__(self, function, *args):
        self._reader, writer = multiprocessing.Pipe(duplex=False)
        self.pid = os.fork()
        if not self.pid:
            try:
                _report(writer, lambda: function(*args))
            finally:
                os._exit(0)
        writer.close()

    def result(self):
        with self._reader:
            result = _receive(self._reader, DEADLINE)
        assert os.waitpid(self.pid, 0)[1] == 0
        return result

    def kill(self):
        """Fails if the child had already failed or crashed."""
        os.kill(self.pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self._reader:
            if code == 0:
                _receive(self._reader, 0)
        assert code in (0, -signal.SIGKILL)

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        assert os.WIFSTOPPED(os.waitpid(self.pid, os.WUNTRACED)[1])

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)


def in_child(function, *args):
    return Child(function, *args).result()


def results(children):
    return [child.result() for child in list(children)]


class Gate:
    """A semaphore across forks, which a killed process cannot leave locked."""

    def __init__(self):
        self._reader, self._writer = os.pipe()

    def open(self, count=1):
        os.write(self._writer, bytes(count))

    def wait(self, count=1):
        for _ in range(count):
            assert select.select([self._reader], [], [], DEADLINE)[0], "nobody opened the gate"
            os.read(self._reader, 1)


def parked(function, *args):
    """Return a child that has made a call, and keeps what it returned until it is killed."""
    done = Gate()

    def park():
        try:
            _kept = function(*args)
        finally:
            done.open()
        signal.pause()

    child = Child(park)
    done.wait()
    return child


def at_once(function, arguments):
    """Call a function in one process for each argument, all released together."""
    ready, start = Gate(), Gate()

    def run(argument):
        ready.open()
        start.wait()
        return function(argument)

    children = [Child(run, argument) for argument in arguments]
    ready.wait(len(children))
    start.open(len(children))
    return results(children)


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
