"""The service, called as a front end other than HTTP would call it."""

import asyncio

import numpy as np
import pytest
from waiting import DEADLINE

import servecore as sc
from servecore.models import Outputs
from servecore.serve.errors import PermissionDenied
from servecore.serve.service import Service

X = {"x": np.float32([1, 2])}


@pytest.fixture
def repo(models, cache):
    models.scaling("m", 2)
    with sc.Repository(models.root, cache=cache, control="explicit", load_models="m") as repo:
        yield repo


@pytest.fixture
def service(repo):
    return Service(repo, max_queue=4, strict_readiness=True, allow_load_overrides=False)


def infer(service):
    return service.infer("m", None, X, None, None, False)


def test_a_miss_is_awaited_and_a_hit_needs_no_event_loop(service, cache):
    assert asyncio.run(infer(service))["y"].tolist() == [2, 4]
    hit = infer(service)
    assert (type(hit), hit.cached, hit["y"].tolist()) == (Outputs, True, [2, 4])
    assert cache.stats().lookups == 2


def test_a_miss_that_is_overtaken_by_a_swap_runs_on_the_new_version(service, repo, models):
    pending = infer(service)
    assert repo.inflight() == {}
    models.scaling("m", 3, version=2)
    repo.load("m").result(DEADLINE)
    outputs = asyncio.run(pending)
    assert (outputs.version, outputs["y"].tolist()) == (2, [3, 6])


def test_a_load_that_brings_a_config_is_refused_whoever_asks(service):
    with pytest.raises(PermissionDenied, match="--allow-load-overrides"):
        asyncio.run(service.load("m", config="max_batch_size: 4", files={}))
    assert service.model_config("m", None)["max_batch_size"] == 0
