"""Declaring and reading variables, the initial values of rows, and bad input."""

import numpy as np
import pytest
from ps_jobs import connect
from waiting import eventually

import servecore as sc
from servecore import ps
from servecore.ps.server.shard import Shard

SGD = ps.SGD(1)


def initial_row(seed, id, dim, scale):
    """The formula in docs/training.md."""

    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    golden = 0x9E3779B97F4A7C15
    start = mix(mix(seed + golden) ^ id % 2**64)
    levels = np.array([mix(start + golden * (i + 1)) >> 40 for i in range(dim)])
    return np.float32((2 * levels + 1) / 2**24 - 1) * np.float32(scale)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_new_row_depends_on_its_seed_and_id_alone(start_job, shards):
    job = start_job(shards, trainers=1)
    table = job.join(0).table(f"t{shards}", dim=5, optimizer=SGD, seed=7, scale=0.3)
    ids = [2**63 - 1, -(2**63), 0, -1, 12345]
    expected = np.stack([initial_row(7, id, 5, 0.3) for id in ids])
    assert np.array_equal(job.join().table(table.name).pull(ids), expected)
    assert not len(table.ids())
    assert np.array_equal(table.pull(ids), expected)
    assert table.ids().tolist() == sorted(ids)


def test_tables_differ_by_default_and_rows_are_uniform(trainer):
    a, b = (trainer.table(name, dim=16, optimizer=SGD).pull(np.arange(5000)) for name in "ab")
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02
    assert np.allclose(np.quantile(a, [0, 0.25, 0.5, 1]), [-0.25, -0.125, 0, 0.25], atol=0.005)


def test_rows_come_in_the_callers_order_and_shape(trainer):
    table = trainer.table("t", dim=3, optimizer=SGD)
    rows = np.stack([table.pull(id) for id in range(10)])
    grid = np.random.default_rng(0).integers(10, size=(4, 5, 6))
    for ids in (grid, grid.T, grid[::2].astype(">u2"), grid[:0], [[1, 1]], np.int8(4)):
        for found in (table.pull(ids), table.prefetch(ids).result()):
            assert found.dtype == np.float32
            assert np.array_equal(found, rows[ids])
    assert table.pull([]).shape == (0, 3)
    table.push([], np.empty((0, 3), np.float32))
    assert trainer.step() == 1


def test_a_repeated_id_is_fetched_once(start_job, monkeypatch):
    asked, pull = [], Shard.pull
    monkeypatch.setattr(Shard, "pull", lambda *args: asked.extend(args[2].ids) or pull(*args))
    table = start_job(trainers=1).join(0).table("t", dim=3, optimizer=SGD)
    table.pull(np.arange(1000) % 10)
    assert sorted(asked) == list(range(10))


def test_a_prefetch_has_the_rows_of_the_last_step(trainer):
    table = trainer.table("t", dim=1, optimizer=SGD, scale=0)
    futures = []
    for _ in range(20):
        futures.append(table.prefetch(ids := np.arange(10)))
        table.push(ids, np.ones((10, 1), np.float32))
        ids += 100
        trainer.step()
    assert [set(future.result().ravel()) for future in futures] == [{-i} for i in range(20)]


def test_changes_are_the_rows_updated_since_the_last_time(start_job, tmp_path):
    job = start_job(trainers=1, mode="async", checkpoints=tmp_path)
    trainer = job.join(0)
    table = trainer.table("t", dim=1, optimizer=SGD, scale=0)
    watched = job.join().table("t")

    def changes(table=watched):
        found = table.changes()
        return found.reset, dict(zip(found.ids.tolist(), found.rows[:, 0].tolist(), strict=True))

    table.pull(np.arange(1000))
    table.push([900, 3], np.float32([[1], [2]]))
    assert changes() == (True, {3: -2, 900: -1})
    assert changes() == (False, {})
    table.push([3, 5], np.float32([[1], [1]]))
    assert changes() == (False, {3: -3, 5: -1})
    assert changes(table) == (True, {3: -3, 5: -1, 900: -1})
    trainer.checkpoint("c")
    table.push([3, 2000], np.float32([[1], [1]]))
    changes()
    trainer.restore("c")
    reset, rows = changes()
    assert (reset, rows[3], 2000 in rows) == (True, -3, False)


ONES = np.ones((4, 2), np.float32)
IDS = np.arange(4)


def spoiled(array, value):
    array = array.copy()
    array.flat[-1] = value
    return array


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_bad_input_raises_and_changes_nothing(start_job, mode):
    job = start_job(trainers=1, mode=mode)
    trainer, wide = job.join(0), np.ones(200_000, np.float32)
    w = trainer.dense("w", init=wide, optimizer=SGD)
    t = trainer.table("t", dim=2, optimizer=SGD, scale=0)
    for mistake, cause in [
        (lambda: w.push(wide[1:]), r"shape \(199999,\), and needs \(200000,\)"),
        (lambda: w.push(wide.astype(float)), "is float64, and must be float32"),
        (lambda: w.push(spoiled(wide, np.nan)), "'w' has a NaN"),
        (lambda: t.push(IDS, spoiled(ONES, np.inf)), "'t' has a NaN or an infinity"),
        (lambda: t.push(IDS * 0, ONES * 3e38), "infinity"),
        (lambda: t.push(IDS, ONES.T), r"shape \(2, 4\), and needs \(4, 2\)"),
        (lambda: t.push(IDS / 1, ONES), "ids must be integers"),
        (lambda: t.pull([2**63]), "does not fit in int64"),
        (lambda: t.pull([2**70]), "fit in int64"),
        (lambda: t.pull([[1], [2, 3]]), "cannot read the ids"),
        (lambda: trainer.table("absent"), "no table named 'absent'"),
        (lambda: trainer.table("w"), "no table named 'w'"),
        (lambda: trainer.table("", dim=2, optimizer=SGD), "a name is"),
        (lambda: trainer.table("new", dim=0, optimizer=SGD), "dim must be"),
        (lambda: trainer.table("new", dim=2, optimizer="sgd"), "must be a ps.SGD"),
        (lambda: trainer.dense("new", init=IDS, optimizer=SGD), "float32 or float64, not int64"),
        (lambda: trainer.dense("new", init=np.nan, optimizer=SGD), "NaN"),
        (lambda: trainer.dense("new", init=ONES), "give both"),
        (lambda: trainer.dense("new"), "no dense tensor named 'new'"),
        (lambda: job.join().table("t").push(IDS, ONES), "only reads"),
        (lambda: job.join().table("new", dim=2, optimizer=SGD), "an evaluator cannot"),
    ]:
        with pytest.raises(sc.InvalidRequest, match=cause):
            mistake()
    trainer.step()
    assert (w.pull() == 1).all()
    assert not len(t.ids())


def test_one_name_cannot_be_declared_two_ways(start_job):
    first, second = start_job().join_all()
    first.dense("w", init=ONES, optimizer=SGD)
    first.table("t", dim=2, optimizer=SGD)
    for mistake, cause in [
        (lambda: second.dense("w", init=ONES.T, optimizer=SGD), r"shape is \(4, 2\), not \(2, 4\)"),
        (lambda: second.dense("w", init=ONES * 2, optimizer=SGD), "init has other values"),
        (lambda: second.dense("t", init=ONES, optimizer=SGD), "it is a table"),
        (lambda: second.table("t", dim=3, optimizer=SGD), "dim is 2, not 3"),
        (lambda: second.table("t", dim=2, optimizer=ps.Adagrad(1)), "optimizer is SGD"),
        (lambda: second.table("t", dim=2, optimizer=SGD, seed=1), "seed is"),
    ]:
        with pytest.raises(sc.InvalidRequest, match=f"already declared differently.*{cause}"):
            mistake()
    assert np.array_equal(second.dense("w", init=ONES, optimizer=ps.SGD(1.0)).pull(), ONES)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ps.SGD(-1), "lr"),
        (lambda: ps.SGD(np.nan), "lr"),
        (lambda: ps.SGD(1, momentum=1), "momentum"),
        (lambda: ps.SGD(1, schedule=lambda step: 1), "schedule"),
        (lambda: ps.Adagrad(1, eps=0), "eps"),
        (lambda: ps.Adam(1, betas=0.9), "betas"),
        (lambda: ps.StepDecay(0), "every must be at least 1"),
        (lambda: ps.StepDecay(1.5), "every must be an int"),
        (lambda: ps.StepDecay(2**63), "every must be at most"),
        (lambda: ps.ExponentialDecay(1.5), "gamma"),
        (lambda: ps.CosineDecay(10, warmup=-1), "warmup"),
        (lambda: ps.Server(mode="geo"), "mode"),
        (lambda: ps.Server(trainers=0), "trainers"),
    ],
)
def test_a_bad_setting_is_named(make, cause):
    with pytest.raises(sc.InvalidRequest, match=cause):
        make()


def test_shards_must_belong_together(start_job):
    job = start_job()
    job.join(0)
    a, b = job.addresses
    for addresses, rank, cause in [
        ([b, a], 1, "in another order"),
        ([a], 1, "belongs with other shards"),
        ([a, b], 2, "rank 2 is too high for trainers=2"),
        (start_job(1).addresses * 2, None, "listed twice"),
        (start_job(1).addresses + start_job(1, mode="async").addresses, 0, "mode='async'"),
    ]:
        with pytest.raises(sc.InvalidRequest, match=cause):
            connect(addresses, rank)
    assert job.join(1).trainers == 2


def test_a_prefetchs_callback_may_use_the_trainer(trainer, threads):
    table, chained = trainer.table("t", dim=1, optimizer=SGD, scale=0), []
    for _ in range(20):
        table.prefetch(IDS).add_done_callback(lambda _: chained.append(table.prefetch(IDS)))
    assert threads.start(trainer.step).result() == 1
    eventually(lambda: len(chained) == 20)
    assert not any(future.result().any() for future in chained)


def test_a_huge_gradient_does_not_make_adam_nan(trainer):
    w = trainer.dense("w", init=ONES, optimizer=ps.Adam(0.1))
    for _ in range(3):
        w.push(ONES * 1e30)
        trainer.step()
    assert np.isfinite(w.pull()).all()
