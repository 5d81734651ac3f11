"""The load threads under frequent thread switches, and after a fork."""

import os
import sys

import pytest
from waiting import DEADLINE

import servecore as sc


@pytest.mark.parametrize("rounds", [300, pytest.param(2000, marks=pytest.mark.slow)])
def test_one_models_futures_complete_in_order(rounds):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with sc.Lifecycle(lambda name, version: version) as lifecycle:
            for _ in range(rounds):
                load = lifecycle.load("m")
                lifecycle.unload("m").result(DEADLINE)
                assert load.done()
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_load_in_a_forked_child_is_refused_and_does_not_hang():
    with sc.Lifecycle(lambda name, version: version) as lifecycle:
        lifecycle.load("m").result(DEADLINE)
        if (child := os.fork()) == 0:
            try:
                lifecycle.load("m").result(DEADLINE)
            except sc.ModelUnavailable as error:
                os._exit(0 if "fork" in str(error) else 2)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
