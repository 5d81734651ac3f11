"""Many threads on one shard's variables. CI also runs this on a free-threaded Python."""

import numpy as np

from servecore import ps

TRAINERS, PUSHES = 4, 30


def test_no_push_is_lost_while_a_table_grows(start_job, threads):
    job = start_job(trainers=TRAINERS, mode="async")

    def train(rank_and_trainer):
        rank, trainer = rank_and_trainer
        w = trainer.dense("w", init=np.zeros(64, np.float32), optimizer=ps.SGD(1))
        items = trainer.table("items", dim=4, scale=0, optimizer=ps.SGD(1))
        for step in range(PUSHES):
            first = 1 + 500 * (step * TRAINERS + rank)
            ids = np.r_[0, first : first + 500]  # one row that all share, and new ones
            items.push(ids, np.full((501, 4), -1, np.float32))
            w.push(np.full(64, -1, np.float32))
            trainer.step()
            assert (items.pull(ids[1:]) == 1).all()
        return w, items

    w, items = threads.map(train, enumerate(job.join_all()))[0]
    assert (w.pull() == TRAINERS * PUSHES).all()
    assert (items.pull(np.array([0])) == TRAINERS * PUSHES).all()
