"""The Prometheus collector, read back through a registry's text."""

import asyncio
import time

import numpy as np
import prometheus_client
import pytest
from serving import samples_in
from waiting import DEADLINE

import servecore as sc
from servecore.metrics import Collector

# As Triton's dashboards ask for them.
OF_CACHE = {
    *(f"nv_cache_num_{what}" for what in ("entries", "lookups", "hits", "misses", "evictions")),
    *("nv_cache_util", "nv_cache_lookup_duration", "nv_cache_insertion_duration"),
}
OF_MODEL = {
    *("nv_cache_num_hits_per_model", "nv_cache_num_misses_per_model"),
    *("nv_cache_hit_duration_per_model", "nv_cache_miss_duration_per_model"),
    *("nv_inference_request_success", "nv_inference_request_duration_us"),
    *("nv_inference_count", "nv_inference_exec_count", "nv_model_load_duration_secs"),
}
SAVED = "servecore_cache_saved_seconds_total"
PAUSE = 0.02  # seconds in each load and each execution
ROWS = {"x": np.ones((3, 1), np.float32)}


class Slow(sc.models.Backend):
    def __init__(self, spec):
        super().__init__(spec)
        time.sleep(PAUSE)

    def infer(self, inputs, outputs, parameters):
        time.sleep(PAUSE)
        if parameters.get("fail"):
            raise RuntimeError("out of luck")
        return {"y": inputs["x"] * 2}


@pytest.fixture
def open_repo(tmp_path):
    def open_repo(cache, name="m", versions=(1,)):
        for version in versions:
            (tmp_path / name / str(version)).mkdir(parents=True)
        (tmp_path / name / "config.pbtxt").write_text(f"""
            backend: "slow" max_batch_size: 8 version_policy {{ all {{}} }}
            response_cache {{ enable: {str(cache is not None).lower()} }}
        """)
        return sc.Repository(tmp_path, cache=cache, backends={"slow": Slow})

    return open_repo


@pytest.fixture
def repo(open_repo, cache):
    with open_repo(cache) as repo:
        yield repo


def scrape(*sources):
    registry = prometheus_client.CollectorRegistry(auto_describe=True)
    registry.register(Collector(*sources))
    return samples_in(prometheus_client.generate_latest(registry).decode())


def test_names_and_labels_are_tritons(cache, repo):
    labels = {
        sample.name: set(sample.labels)
        for family in Collector(cache, repo).collect()
        for sample in family.samples
    }
    assert all(labels[name] == set() for name in OF_CACHE)
    assert all(labels[name] == {"model", "version"} for name in OF_MODEL)
    assert labels["nv_inference_request_failure"] == {"model", "version", "reason"}


def test_a_cache_alone_reports_its_counts(cache, put_all):
    keys = put_all(cache, range(5), np.zeros(1 << 20, np.uint8))
    cache.get(keys[4]), cache.get(keys[3]), cache.get(cache.key("new", model="m"))
    cache.evict(1)
    found = {name: value for (name,), value in scrape(cache).items()}
    assert found.keys() == {*OF_CACHE, SAVED}
    counts = {"entries": 4, "lookups": 3, "hits": 2, "misses": 1, "evictions": 1}
    assert {what: found[f"nv_cache_num_{what}"] for what in counts} == counts
    assert 0.5 <= found["nv_cache_util"] < 0.6  # four of its eight MiB, and the bookkeeping
    assert found["nv_cache_lookup_duration"] == pytest.approx(cache.stats().lookup_ns / 1000)
    assert found["nv_cache_insertion_duration"] == pytest.approx(cache.stats().insert_ns / 1000)


def test_a_hit_is_a_success_and_no_execution(cache, repo):
    for _ in range(4):
        repo.infer("m", ROWS)
    expected = {
        "nv_inference_request_success": 4,
        "nv_cache_num_hits_per_model": 3,
        "nv_cache_num_misses_per_model": 1,
        "nv_inference_exec_count": 1,
        "nv_inference_count": 3,
    }
    found = scrape(cache, repo)
    assert {name: found[name, "m", "1"] for name in expected} == expected


def test_requests_that_share_an_execution_are_hits(cache, repo):
    async def together():
        await asyncio.gather(*(repo.ainfer("m", ROWS) for _ in range(8)))

    asyncio.run(together())
    found = scrape(cache, repo)
    assert found["nv_inference_exec_count", "m", "1"] == 1
    assert found["nv_cache_num_hits_per_model", "m", "1"] == 7


def test_durations_are_in_tritons_units(cache, open_repo):
    began_at = time.perf_counter()
    with open_repo(cache) as repo:
        for _ in range(3):
            repo.infer("m", ROWS)
        found, elapsed = scrape(cache, repo), time.perf_counter() - began_at
    assert PAUSE <= found["nv_model_load_duration_secs", "m", "1"] < elapsed
    whole = found["nv_inference_request_duration_us", "m", "1"]
    assert PAUSE * 1e6 <= found["nv_inference_compute_infer_duration_us", "m", "1"] < whole
    assert whole < elapsed * 1e6
    for part in ("nv_cache_hit_duration_per_model", "nv_cache_miss_duration_per_model"):
        assert 0.1 < found[part, "m", "1"] < whole - PAUSE * 1e6
    assert 2 * PAUSE * 0.9 <= found[SAVED,] < 2 * elapsed


def test_failures_have_tritons_reasons(cache, repo):
    with pytest.raises(sc.InferenceError):
        repo.infer("m", ROWS, parameters={"fail": True})
    for _ in range(2):
        with pytest.raises(sc.InvalidRequest):
            repo.infer("m", {"x": np.ones((9, 1))})

    async def give_up():
        task = asyncio.create_task(repo.ainfer("m", ROWS))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(give_up())
    found = scrape(cache, repo)
    expected = {"BACKEND": 1, "OTHER": 2, "CANCELED": 1, "REJECTED": 0}
    assert {
        why: found["nv_inference_request_failure", "m", why, "1"] for why in expected
    } == expected
    assert found["nv_inference_request_success", "m", "1"] == 0


def test_each_ready_version_has_its_own_series_and_no_other_name_gets_one(open_repo):
    with open_repo(None, versions=(1, 2)) as repo:
        repo.infer("m", ROWS)
        with pytest.raises(sc.ModelNotFound):
            repo.infer("made up", ROWS)
        found = scrape(None, repo)
        successes = {key[1:]: n for key, n in found.items() if key[0].endswith("_success")}
        assert successes == {("m", "1"): 0, ("m", "2"): 1}
        assert not OF_CACHE & {key[0] for key in found}
        repo.unload("m").result(DEADLINE)
        assert scrape(None, repo) == {}


@pytest.mark.parametrize(("name", "label"), [('a"b\\c\nd é',) * 2, ("a\udcff", "a?")])
def test_any_folder_name_makes_a_valid_label(open_repo, name, label):
    with open_repo(None, name) as repo:
        assert scrape(None, repo)["nv_inference_count", label, "1"] == 0


def test_a_scrape_outlives_the_cache(cache):
    cache.close()
    assert scrape(cache) == {}


def test_a_repository_in_the_caches_place_is_refused_at_once(repo):
    with pytest.raises(TypeError, match="got Repository and NoneType"):
        Collector(repo)
