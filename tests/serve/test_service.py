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


class Unlisted(dict):
    """Allows a lookup, but not a pass over the items."""

    def __iter__(self):
        raise AssertionError("every past version was visited")

    items = keys = values = __iter__


def test_readiness_and_polling_do_not_visit_past_versions(models):
    models.scaling("m", 1, config="")
    with sc.Repository(models.root) as repo:
        models.scaling("m", 2, version=2, config="")
        repo.load("m").result(DEADLINE)
        record = repo._records["m"]
        record.ended = Unlisted(record.ended)
        service = Service(repo, max_queue=1, strict_readiness=True, allow_load_overrides=False)
        assert service.is_ready() and service.is_model_ready("m", None)
        assert not service.is_model_ready("m", 1)
        assert service.model_metadata("m", None)["versions"] == ["2"]
        assert list(repo.live_states(strict=True)["m"]) == [2]
        with pytest.raises(sc.ModelUnavailable, match="replaced by a later load"):
            repo.acquire("m", 1)
