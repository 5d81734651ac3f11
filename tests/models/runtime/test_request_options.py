"""The `fresh` and `queue_limit` options of a request."""

import asyncio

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
    pause = probe.pause_at("infer m/1")

    async def main():
        waiting = [asyncio.create_task(repo.ainfer("m", request(n), queue_limit=2)) for n in (1, 2)]
        await asyncio.sleep(0)
        with pytest.raises(sc.ModelUnavailable, match="has 2 requests waiting"):
            await repo.ainfer("m", request(3), queue_limit=2)
        assert (await repo.ainfer("m", request(0), queue_limit=2)).cached
        pause.resume()
        assert await asyncio.gather(*waiting) == [{"y": [1]}, {"y": [2]}]
        assert await repo.ainfer("m", request(3), queue_limit=2) == {"y": [3]}

    asyncio.run(main())
    assert repo.stats()["m", 1].failures == {"REJECTED": 1, "CANCELED": 0, "BACKEND": 0, "OTHER": 0}
