"""Trainers and shards that finish, time out, die or come back."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from proxy import Proxy
from ps_jobs import connect, give_up_on_dead_shards, serve
from waiting import DEADLINE, eventually

import servecore as sc
from servecore import ps, rpc
from servecore.ps.client import shards

pytestmark = pytest.mark.usefixtures("report_loss_at_once", "only_the_leader_times_out")


def scalar(trainer):
    return trainer.dense("w", init=0.0, optimizer=ps.SGD(1))


def idle(addresses, rank):
    with connect(addresses, rank) as trainer:
        scalar(trainer).push(1000.0)
        yield
        trainer.step()


def start_idle(children, job, rank):
    child = children.start(idle, job.addresses, rank)
    child.get()
    return child


@pytest.mark.parametrize("finish", [ps.Client.complete, ps.Client.close, ps.Client.barrier])
def test_trainers_with_uneven_data_finish(start_job, threads, finish):
    def train(trainer):
        w = scalar(trainer)
        for _ in range(trainer.rank + 1):
            w.push(6.0 * trainer.rank)
            trainer.step()
        finish(trainer)

    job = start_job(trainers=3)
    threads.map(train, job.join_all())
    assert job.join().dense("w").pull() == -((0 + 6 + 12) / 3 + (6 + 12) / 2 + 12)


def test_after_complete_a_trainer_only_reads(trainer):
    w = scalar(trainer)
    w.push(1.0)
    with pytest.raises(sc.InvalidRequest, match="needs a step"):
        trainer.complete()
    trainer.step()
    trainer.complete()
    assert w.pull() == -1
    with pytest.raises(sc.InvalidRequest, match="complete"):
        trainer.step()


def test_a_timeout_names_the_missing_and_applies_nothing(start_job, threads):
    job = start_job(trainers=3)
    first = job.join(0)
    scalar(first).push(1000.0)
    with pytest.raises(rpc.Timeout, match=r"step\(\) timed out.*ranks 1, 2"):
        first.step(timeout=0.05)
    scalar(first).push(3.0)
    assert threads.map(ps.Client.step, [first, job.join(1), job.join(2)]) == [1, 1, 1]
    assert scalar(first).pull() == -1


def test_trainers_that_wait_for_different_things_are_told(start_job, threads):
    first, second = start_job().join_all()
    for call in (threads.start(first.barrier), threads.start(second.checkpoint, "a")):
        with pytest.raises(sc.InvalidRequest, match=r"rank 0 called barrier.*1 called checkpoint"):
            call.result()
    threads.map(ps.Client.barrier, [first, second])


@pytest.mark.parametrize("has_arrived", [False, True])
def test_a_death_fails_the_step_for_each_survivor_once(start_job, children, threads, has_arrived):
    job = start_job(trainers=3)
    early, late, victim = job.join(0), job.join(2), start_idle(children, job, 1)
    if has_arrived:
        victim.go()
    scalar(early).push(1000.0)
    waiting = threads.start(early.step)
    eventually(lambda: len(job.waiting_ranks()) == 1 + has_arrived)
    victim.kill()
    for fail in (waiting.result, late.step):
        with pytest.raises(rpc.PeerLost, match="lost rank 1"):
            fail()
    with pytest.raises(rpc.PeerLost, match="rank 1 did not rejoin"):
        late.step(timeout=0.05)

    scalar(back := job.join(1)).push(3.0)
    assert threads.map(ps.Client.step, [early, back, late]) == [1, 1, 1]
    assert scalar(late).pull() == -1


@pytest.mark.parametrize(
    ("fate", "peer_timeout"),
    [
        pytest.param(signal.SIGKILL, DEADLINE, id="killed"),
        # Only the heartbeat notices a frozen process, so this waits out the default timeout.
        pytest.param(signal.SIGSTOP, 10, id="frozen", marks=pytest.mark.slow),
    ],
)
def test_a_dead_trainer_can_be_dropped_and_rejoin(start_job, children, threads, fate, peer_timeout):
    job = start_job(on_lost="drop", peer_timeout=peer_timeout)
    survivor = job.join(0)
    start_idle(children, job, 1).halt(fate)
    scalar(survivor).push(1.0)
    assert (survivor.step(), scalar(survivor).pull()) == (1, -1)
    back = job.join(1, takeover=True)
    assert back.global_step == 1
    scalar(back).push(4.0)
    assert threads.map(ps.Client.step, [survivor, back]) == [2, 2]
    assert scalar(back).pull() == -3


def test_a_trainer_that_was_cut_off_cannot_apply_a_stale_gradient(start_job, threads):
    job = start_job(1, on_lost="drop")
    survivor, proxy = job.join(0), job.enter_context(Proxy(job.addresses[0]))
    job.addresses = [proxy.address]
    scalar(cut_off := job.join(1)).push(1000.0)
    with proxy.outage():
        assert survivor.step() == 1
    with pytest.raises(rpc.PeerLost, match="went on while rank 1 was lost"):
        cut_off.step()
    assert threads.map(ps.Client.step, [survivor, cut_off]) == [2, 2]
    assert scalar(survivor).pull() == 0


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_shard_fails_every_waiter(start_job, threads, victim):
    job = start_job(trainers=6, in_processes=True)
    a, b, c, d, e = trainers = [job.join(rank, timeout=10 * DEADLINE) for rank in range(5)]
    table = e.table("t", dim=1, optimizer=ps.SGD(1))
    waits = [threads.start(a.step), threads.start(b.barrier), threads.start(c.all_gather, 1)]
    waits += [threads.start(d.read, "x", rank=5), e.offer("x", 1)]
    job.shards[victim].kill()
    for trainer in trainers:
        give_up_on_dead_shards(trainer)
    for wait in [*waits, table.prefetch(np.arange(50))]:
        with pytest.raises(rpc.PeerLost, match=job.addresses[victim]):
            wait.result(DEADLINE)


def test_a_restarted_shard_is_never_taken_for_the_old_one(start_job, children):
    job = start_job(trainers=1, in_processes=True)
    table = job.join(0).table("t", dim=1, optimizer=ps.SGD(1))
    job.shards[1].kill()
    children.start(serve, job.addresses[1]).get()
    for _ in range(2):
        with pytest.raises(rpc.PeerLost, match="restarted"):
            table.pull(np.arange(50))
    with pytest.raises(sc.InvalidRequest, match="restart them all"):
        job.join()


def test_shutdown_ends_the_shards_and_wakes_the_waiters(start_job, threads):
    job = start_job(trainers=3)
    waits = [threads.start(job.join(0).step), threads.start(job.join(1).all_gather, 1)]
    eventually(lambda: job.waiting_ranks() and job.shards[0]._exchange._offers)
    job.join().shutdown()
    for wait in waits:
        with pytest.raises(rpc.PeerLost, match=r"shut down|clos"):
            wait.result()
    assert [shard.wait(DEADLINE) for shard in job.shards] == [True, True]


def test_a_death_fails_an_exchange(start_job, children, threads):
    job = start_job()
    victim, waiting = start_idle(children, job, 1), threads.start(job.join(0).all_gather, 1)
    victim.kill()
    with pytest.raises(rpc.PeerLost, match="lost rank 1"):
        waiting.result()


@pytest.mark.parametrize("ending", [pytest.param("shutdown", marks=pytest.mark.slow), "SIGTERM"])
def test_a_shard_runs_from_the_shell(tmp_path, monkeypatch, ending):
    command = [sys.executable, "-m", "servecore", "ps", "--trainers=1", "--checkpoints", tmp_path]
    command.append(f"--peer-timeout={DEADLINE}")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as shard:
        try:
            with connect([shard.stdout.readline().strip()], None) as trainer:
                scalar(trainer).push(2.0)
                assert (trainer.step(), trainer.checkpoint("one")) == (1, 1)
                trainer.shutdown() if ending == "shutdown" else shard.terminate()
            assert shard.wait(DEADLINE) == 0
        finally:
            shard.kill()
    assert (tmp_path / "one").is_dir()


def test_an_interrupted_step_is_cancelled(start_job, threads, monkeypatch):
    job = start_job()
    first, second = job.join_all()

    is_done = shards._is_done

    def interrupt(future, seconds):
        monkeypatch.setattr(shards, "_is_done", is_done)
        eventually(job.waiting_ranks)
        raise KeyboardInterrupt

    scalar(first).push(1000.0)
    monkeypatch.setattr(shards, "_is_done", interrupt)
    with pytest.raises(KeyboardInterrupt):
        first.step()
    with pytest.raises(rpc.Timeout, match="rank 0"):
        second.step(timeout=0.05)
    assert threads.map(ps.Client.step, [first, second]) == [1, 1]
    assert scalar(first).pull() == 0


def test_a_rank_that_has_finished_waits_for_the_next_job(start_job, threads):
    job = start_job()
    first, second = job.join_all()
    threads.map(ps.Client.step, [first, second])
    first.close()
    next_job = threads.start(lambda: job.join(0).step())
    assert second.step() == 2
    second.close()
    assert job.join(1).step() == next_job.result() == 3


def test_a_trainer_that_exits_without_finishing_has_failed(start_job, run_python):
    job = start_job()
    survivor = job.join(0)
    run_python(
        "import sys; from servecore import ps; ps.Client(sys.argv[1:], rank=1)", *job.addresses
    )
    with pytest.raises(rpc.PeerLost, match="lost rank 1"):
        survivor.step()
