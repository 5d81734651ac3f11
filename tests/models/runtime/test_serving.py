"""What a server asks of a repository: fresh answers, a bounded queue, uploads and counts."""

import asyncio
import os
import time

import numpy as np
import pytest

import servecore as sc

CACHED = "response_cache { enable: true }"


def request(value):
    return {"x": np.full(1, value, np.float32)}


def test_a_fresh_answer_is_stored_only_where_there_was_none(serve_spied, spy, cache, ask):
    repo = serve_spied(CACHED, cache=cache)
    ask(repo, fresh=True)
    spy.respond = lambda inputs: {"y": inputs["x"] * 7}
    answers = ask(repo), ask(repo, fresh=True), ask(repo)
    assert [(one.scale, one.cached) for one in answers] == [(1, True), (7, False), (1, True)]


def test_a_full_queue_refuses_misses_and_still_answers_hits(serve_spied, cache, probe):
    repo = serve_spied(CACHED, cache=cache)
    repo.infer("m", request(0))
    gate = probe.hold("infer m/1")

    async def main():
        waiting = [asyncio.create_task(repo.ainfer("m", request(n), queue_limit=2)) for n in (1, 2)]
        await asyncio.sleep(0)
        with pytest.raises(sc.ModelUnavailable, match="has 2 requests waiting"):
            await repo.ainfer("m", request(3), queue_limit=2)
        assert (await repo.ainfer("m", request(0), queue_limit=2)).cached
        gate.open()
        assert await asyncio.gather(*waiting) == [{"y": [1]}, {"y": [2]}]
        assert await repo.ainfer("m", request(3), queue_limit=2) == {"y": [3]}

    asyncio.run(main())
    assert repo.stats()["m", 1].failures == {"REJECTED": 1, "CANCELED": 0, "BACKEND": 0, "OTHER": 0}


def test_uploaded_files_replace_the_folder_and_go_with_the_model(serve_spied, spy, eventually):
    repo = serve_spied()
    repo.load("m", config={"backend": "spy"}, files={"3/weights": b"abc"}).result(30)
    location = spy.specs[-1].location
    assert (location / "3/weights").read_bytes() == b"abc"
    assert list(repo.live_states(strict=True)["m"]) == [3]
    repo.unload("m").result(30)
    eventually(lambda: not location.exists())


def test_an_upload_needs_a_config_and_stays_in_its_folder(open_spied, tmp_path):
    repo = open_spied()
    with pytest.raises(sc.InvalidRequest, match="must bring a config"):
        repo.load("m", files={"1/weights": b""})
    for path in ("../escaped", "1/../../escaped", str(tmp_path / "escaped")):
        with pytest.raises(sc.InvalidRequest, match="outside the model's folder"):
            repo.load("m", config={}, files={path: b""})
    assert not (tmp_path / "escaped").exists()


def test_a_forked_child_leaves_its_parents_upload(run_python):
    printed = run_python("""
        import os
        import sys
        import servecore as sc

        class Noting(sc.models.Backend):
            def __init__(self, spec):
                super().__init__(spec)
                Noting.location = spec.location

            def infer(self, inputs, outputs, parameters): ...

        with sc.Repository(".", control="explicit", backends={"noting": Noting}) as repo:
            repo.load("m", config={"backend": "noting"}, files={"1/weights": b""}).result()
            if os.fork() == 0:
                sys.exit()
            os.wait()
            print(Noting.location.exists())
    """)
    assert printed == "True"


def test_a_name_too_long_for_a_folder_is_not_found_and_not_remembered(open_spied):
    repo = open_spied()
    assert isinstance(repo.load("n" * 300).exception(30), sc.ModelNotFound)
    assert repo.failures() == {}


def test_stats_count_hits_as_successes_and_rows_only_when_run(serve_spied, cache):
    repo = serve_spied(f"max_batch_size: 8 {CACHED}", cache=cache)
    assert repo.stats()["m", 1].last_request is None
    before = time.time()
    for rows in (3, 3, 3, 2):
        repo.infer("m", {"x": np.ones((rows, 1), np.float32)})
    stats = repo.stats()["m", 1]
    assert (stats.successes, stats.hits, stats.misses) == (4, 2, 2)
    assert (stats.executions, stats.inferences) == (2, 5)
    assert before - 1 < stats.last_request < time.time() + 1


def test_stats_outlast_a_reload(serve_spied, ask):
    repo = serve_spied()
    ask(repo)
    repo.load("m").result(30)
    ask(repo)
    assert repo.stats()["m", 1].successes == 2


def test_repositories_with_one_stats_dir_each_report_the_total(serve_spied, tmp_path, ask):
    first, second = (serve_spied(stats_dir=tmp_path / "stats") for _ in range(2))
    for repo in (first, second, second):
        ask(repo)
    assert first.stats()["m", 1].successes == second.stats()["m", 1].successes == 3
    second.close()
    assert first.stats()["m", 1].successes == 3


def test_a_stats_dir_does_not_grow_with_each_version(serve_spied, folder, tmp_path):
    repo = serve_spied(stats_dir=tmp_path / "stats")
    for version in range(2, 25):
        folder.write(f"m/{version}/data", "")
        repo.load("m").result(30)
    assert len(os.listdir(tmp_path / "stats")) < 20
