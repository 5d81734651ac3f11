"""Values that trainers pass to each other: `offer`, `read` and `all_gather`."""

import numpy as np
import pytest
from waiting import DEADLINE, LONG_DEADLINE

from servecore import rpc
from servecore.ps import messages

pytestmark = pytest.mark.usefixtures("only_the_leader_times_out")


def test_an_offer_lasts_until_every_peer_has_read_it(start_job, assert_same):
    first, second, third = start_job(trainers=3).join_all()
    value = {"x": np.arange(100_000), "note": "hello"}
    offered = first.offer("stats", value)
    value["x"] += 1
    assert_same(second.read("stats", rank=0), {"x": np.arange(100_000), "note": "hello"})
    with pytest.raises(rpc.Timeout, match="rank 0"):
        second.read("stats", rank=0, timeout=0.05)
    assert not offered.done()
    assert third.read("stats", rank=0)["note"] == "hello"
    assert offered.result(DEADLINE) is None
    with pytest.raises(rpc.Timeout, match=r"offer\('stats'\).*ranks 1, 2"):
        first.offer("stats", 1, timeout=0.05).result(DEADLINE)


@pytest.mark.parametrize("limit", [66, pytest.param(256, marks=pytest.mark.slow)])
def test_many_offers_neither_starve_the_readers_nor_pile_up(start_job, monkeypatch, limit):
    """The real limit is 256. Two trainers' 66 are already more than RPC's default of threads."""
    monkeypatch.setattr(messages, "MAX_OFFERS", min(limit, messages.MAX_OFFERS))
    job = start_job(1)
    first, second = job.join_all(timeout=LONG_DEADLINE)
    offers = [trainer.offer(str(i), i) for trainer in (first, second) for i in range(limit)]
    with pytest.raises(rpc.Busy, match=f"{limit} offers"):
        first.offer("more", 0)
    assert second.read(str(limit - 1), rank=0) == limit - 1
    assert offers[limit - 1].result(LONG_DEADLINE) is None
    job.shards[0].close()  # Otherwise each client would wait for its other offers as it closes.


def test_all_gather_can_be_reused_at_once_and_skips_those_who_left(start_job, threads):
    *trainers, leaver = start_job(trainers=4).join_all()
    leaver.complete()

    def gather(trainer):
        return [trainer.all_gather((trainer.rank, index)) for index in range(30)]

    expected = [[(0, index), (1, index), (2, index), None] for index in range(30)]
    assert threads.map(gather, trainers) == [expected] * 3
    with pytest.raises(rpc.PeerLost, match="rank 3 has left"):
        trainers[0].read("x", rank=3)


def test_an_all_gather_that_times_out_can_be_called_again(start_job, threads):
    first, second, third = start_job(trainers=3).join_all()
    waiting = threads.start(second.all_gather, "b")
    with pytest.raises(rpc.Timeout, match=r"rank.* 2"):
        first.all_gather("given up", timeout=0.1)
    calls = [threads.start(third.all_gather, "c"), threads.start(first.all_gather, "a"), waiting]
    assert [call.result() for call in calls] == [["a", "b", "c"]] * 3
