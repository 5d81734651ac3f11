"""Load threads against the interpreter's own events: thread switches and forks."""

import os
import sys

import pytest

import servecore as sc


def test_one_models_futures_complete_in_order():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with sc.Lifecycle(lambda name, version: version) as life:
            for _ in range(2000):
                load = life.load("m")
                life.unload("m").result(30)
                assert load.done()
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_load_in_a_forked_child_is_refused_and_does_not_hang():
    with sc.Lifecycle(lambda name, version: version) as life:
        life.load("m").result(30)
        if (child := os.fork()) == 0:
            try:
                life.load("m").result(5)
            except sc.ModelUnavailable as error:
                os._exit(0 if "fork" in str(error) else 2)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
