"""Functions of a test file, run in processes of their own. Every wait has a deadline."""

import contextlib
import inspect
import multiprocessing
import os
import runpy
import signal
import traceback

import pytest
from waiting import DEADLINE

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["asyncio", "numpy.ma", "pytest", "servecore", "servecore.rpc"])


class Child:
    """A generator pauses at each `yield`, whose value `get` returns, until `go` resumes it."""

    def __init__(self, function, *args, **kwargs):
        self._pipe, theirs = _context.Pipe()
        where = inspect.getfile(function), function.__name__
        self._process = _context.Process(target=_run, args=(theirs, *where, args, kwargs))
        self._process.start()
        theirs.close()

    def get(self):
        """Return the next value that it yields or returns."""
        assert self._pipe.poll(DEADLINE), "a process hangs"
        try:
            value, failure = self._pipe.recv()
        except EOFError:
            value, failure = None, "a process died before it answered"
        if failure:
            pytest.fail(failure, pytrace=False)
        return value

    def go(self, value=None):
        self._pipe.send(value)
        return self

    def signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
        self._process.join(DEADLINE)
        self._pipe.close()


class Children(contextlib.ExitStack):
    def start(self, function, *args, **kwargs):
        child = Child(function, *args, **kwargs)
        self.callback(child.kill)
        return child

    def map(self, function, arguments, *args, **kwargs):
        started = [self.start(function, argument, *args, **kwargs) for argument in arguments]
        return [child.get() for child in started]


def _run(pipe, path, name, args, kwargs):
    try:
        result = runpy.run_path(path)[name](*args, **kwargs)
        if inspect.isgenerator(result):
            steps, reply = result, None
            try:
                while True:
                    pipe.send((steps.send(reply), None))
                    reply = pipe.recv()
            except StopIteration as stop:
                result = stop.value
        pipe.send((result, None))
    except EOFError:
        os._exit(1)
    except BaseException:
        pipe.send((None, traceback.format_exc()))
