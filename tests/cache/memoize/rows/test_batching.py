"""`memoize_rows(batch=)` in threads."""

import itertools
import os
import threading

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from interrupts import interrupted_everywhere
from waiting import DEADLINE

import servecore as sc

FOR_EVER = 1e6  # a max_wait that makes a batch start only when it is full


class Model:
    """Records its batches. It fails on "bad", and waits for `release` on "hold"."""

    def __init__(self, cache, threads, decorator=None, **batching):
        self.batches, self.release, self._threads = [], threading.Event(), threads
        options = {"batch": sc.Batching(**{"max_wait": 0, **batching}), **(decorator or {})}

        @cache.memoize_rows("texts", **options)
        def upper(texts, suffix=""):
            self.batches.append(list(texts))
            if "hold" in texts:
                assert self.release.wait(DEADLINE)
            if "bad" in texts:
                raise KeyError("bad")
            return [text.upper() + str(suffix) for text in texts]

        self.upper = upper

    def queue(self, *calls):
        """Start calls in turn, behind one that keeps the function busy."""
        started = []
        for call in (["hold"], *calls):
            args = call if type(call) is tuple else (call,)
            started.append(self._threads.start(self.upper, *args))
            self._threads.settle()
        return started[1:]

    def run(self, *calls):
        started = self.queue(*calls)
        self.release.set()
        return [call.exception() or call.result() for call in started]


@pytest.fixture
def new_model(cache, threads):
    return lambda *args, **options: Model(cache, threads, *args, **options)


def test_distinct_missed_rows_of_concurrent_callers_run_together(new_model):
    model = new_model()
    model.upper(["a"])
    answers = model.run(["a", "b", "b"], ["c", "b"], ["d"])
    assert answers == [["A", "B", "B"], ["C", "B"], ["D"]]
    assert model.batches == [["a"], ["hold"], ["b", "c", "d"]]
    assert model.upper(list("dcba")) == list("DCBA")
    assert len(model.batches) == 3


def test_a_full_batch_does_not_wait(new_model, threads):
    model = new_model(max_size=3, max_wait=FOR_EVER)
    assert threads.map(model.upper, [["a"], ["b"], ["c"]]) == [["A"], ["B"], ["C"]]
    assert list(map(sorted, model.batches)) == [["a", "b", "c"]]


def test_a_lone_row_runs_after_max_wait(new_model):
    assert new_model(max_wait=0.01).upper(["a"]) == ["A"]


def test_a_hit_does_not_wait_for_a_batch(new_model):
    model = new_model()
    model.upper(["a"])
    model.queue(["b"])
    assert model.upper(["a"]) == ["A"]
    model.release.set()


@pytest.mark.parametrize("key", [None, lambda texts, suffix="": [(t, suffix) for t in texts]])
def test_only_calls_with_equal_other_arguments_share_a_batch(new_model, key):
    model = new_model({"key": key})
    answers = model.run((["a"], 1), (["b"], 1.0), (["c"], 1), (("d",), 1))
    assert answers == [["A1"], ["B1.0"], ["C1"], ["D1"]]
    assert model.batches[1:] == [["a", "c"], ["b"], ["d"]]


def test_only_rows_whose_shapes_and_dtypes_fit_share_a_batch(cache, threads):
    shapes = []

    @cache.memoize_rows("x", batch=sc.Batching(max_size=2, max_wait=FOR_EVER))
    def double(x):
        shapes.append((x.shape, x.dtype))
        return x * 2

    kinds = (3, np.float32), (4, np.float32), (3, np.int8)
    calls = [np.full((1, width), n, dtype) for n in (1, 2) for width, dtype in kinds]
    for x, y in zip(calls, threads.map(double, calls), strict=True):
        np.testing.assert_array_equal(y, x * 2, strict=True)
    assert set(shapes) == {((2, width), np.dtype(dtype)) for width, dtype in kinds}


def test_a_row_that_raises_fails_only_its_own_callers(new_model):
    answers = new_model().run(["a"], ["bad", "b"], ["c"], ["b"], ["bad"], ["d"])
    assert [type(answer) for answer in answers] == [list, KeyError, list, list, KeyError, list]
    assert [answer for answer in answers if type(answer) is list] == [["A"], ["C"], ["B"], ["D"]]


def test_a_full_queue_refuses_at_once_but_takes_a_caller_who_adds_no_row(new_model, threads):
    model = new_model(max_queue=2)
    queued = model.queue(["a", "b"], ["b"])
    with pytest.raises(sc.QueueFull, match="upper is full: 2 are waiting"):
        model.upper(["c"])
    model.release.set()
    assert [call.result() for call in queued] == [["A", "B"], ["B"]]
    assert model.upper(list("cdefg")) == list("CDEFG")  # more than max_queue, but it is alone


def test_a_large_call_is_cut_up_and_keeps_the_batches_that_ended(new_model):
    model = new_model(max_size=2)
    with pytest.raises(KeyError):
        model.upper(["a", "b", "c", "d", "bad"])
    assert model.upper(list("abcde")) == list("ABCDE")
    assert model.batches == [["a", "b"], ["c", "d"], ["bad"], ["e"]]


def test_a_large_call_takes_turns_with_others(new_model):
    model = new_model(max_size=2)
    assert model.run(list("abcdef"), ["x", "f"]) == [list("ABCDEF"), ["X", "F"]]
    assert model.batches[1:] == [["a", "b"], ["x", "f"], ["c", "d"], ["e"]]


def test_rows_of_like_length_run_together(new_model):
    model, texts = new_model(max_size=2, length=len), ["a", "bbbbbbb", "cc", "dddddd"]
    assert model.upper(texts) == [text.upper() for text in texts]
    assert model.batches == [["bbbbbbb", "dddddd"], ["a", "cc"]]
    model.run(["e"], ["ffffff"], ["gg"], ["hhhhhhh"])
    assert model.batches[3:] == [["e", "gg"], ["ffffff", "hhhhhhh"]]


def test_the_progress_bar_counts_the_missed_rows(run_python):
    printed = run_python("""
        import contextlib, sys, servecore as sc
        batch = sc.Batching(max_size=2, progress=True)
        same = sc.Cache("1MiB").memoize_rows("xs", batch=batch)(lambda xs: xs)
        with contextlib.redirect_stderr(sys.stdout):
            same([0])
            print("small", flush=True)
            same(list(range(6)))
    """)
    assert printed.startswith("small")
    assert "5/5" in printed


def test_concurrency_is_how_many_batches_run_at_once(cache, threads):
    barrier = threading.Barrier(2)

    @cache.memoize_rows("xs", batch=sc.Batching(max_size=1, concurrency=2))
    def meet(xs):
        barrier.wait(DEADLINE)
        return xs

    assert threads.map(meet, [[1], [2]]) == [[1], [2]]


def test_the_function_runs_on_a_callers_thread(cache):
    @cache.memoize_rows("xs", batch=sc.Batching())
    def has_grad(xs):
        return [torch.is_grad_enabled() for _ in xs]

    with torch.no_grad():
        assert has_grad([1]) == [False]


def test_a_function_may_reuse_its_output(cache, threads):
    buffer = np.zeros(4)

    @cache.memoize_rows("x", batch=sc.Batching(max_size=4, max_wait=0))
    def negate(x):
        return np.negative(x, out=buffer[: len(x)])

    def call(start):
        return all(negate(np.array([n], float)) == -n for n in range(start, start + 200))

    assert all(threads.map(call, range(0, 1200, 200)))


def test_a_buffer_that_is_refilled_while_its_rows_wait_stores_nothing_wrong(new_model):
    model, texts = new_model(), ["a"]
    (call,) = model.queue(texts)
    texts[0] = "b"
    model.release.set()
    assert (call.result(), model.upper(["a"]), model.upper(["b"])) == (["A"], ["A"], ["B"])


def test_a_change_to_the_first_callers_arguments_reaches_no_other_caller(cache, threads):
    first = {"scale": 2}

    @cache.memoize_rows("xs", batch=sc.Batching(max_size=2, max_wait=0.2))
    def scale(xs, options):
        first["scale"] = 100
        return [x * options["scale"] for x in xs]

    threads.start(scale, [1], first)
    threads.settle()
    assert scale([3], {"scale": 2}) == [6]
    assert scale([1], {"scale": 2}) == [2]


def test_the_function_may_call_itself(cache, threads):
    @cache.memoize_rows("ns", batch=sc.Batching(max_wait=0))
    def factorial(ns):
        return [n * factorial([n - 1])[0] if n else 1 for n in ns]

    assert threads.map(factorial, [[5], [4], [3, 6]]) == [[120], [24], [6, 720]]


def test_audits_and_empty_calls_wait_their_turn(new_model):
    model = new_model({"audit": 1})
    model.upper(["a"])
    calls = model.queue(["a"], [])
    assert model.batches == [["a"], ["hold"]]
    model.release.set()
    assert [call.result() for call in calls] == [["A"], []]
    assert model.upper.cache_info().audits == 1


def test_each_caller_of_a_joined_frame_gets_its_own_index(cache, threads):
    @cache.memoize_rows("frame", batch=sc.Batching(max_size=3, max_wait=FOR_EVER))
    def total(frame):
        return frame.sum(axis=1)

    frames = [pd.DataFrame({"a": [1, 2]}, index=["x", "y"]), pd.DataFrame({"a": [3]}, index=["x"])]
    for frame, answer in zip(frames, threads.map(total, frames), strict=True):
        pd.testing.assert_series_equal(answer, frame.sum(axis=1))


def test_an_interrupt_anywhere_leaves_the_function_usable(new_model, threads):
    model, numbers = new_model(), itertools.count()
    texts = [str(next(numbers))]
    model.upper(["warm"])
    for _ in interrupted_everywhere(lambda: model.upper(texts)):
        assert threads.start(model.upper, [*texts, "a"]).result() == [*texts, "A"]
        texts[0] = str(next(numbers))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_batch(new_model):
    model = new_model()
    model.queue(["a"])
    if (child := os.fork()) == 0:
        os._exit(model.upper(["a"]) != ["A"])
    model.release.set()
    assert os.waitpid(child, 0)[1] == 0


def test_a_batched_function_can_be_sent_to_a_worker(cache):
    @cache.memoize_rows("xs", batch=sc.Batching(max_size=2))
    def sizes(xs):
        return [len(xs)] * len(xs)

    sizes([0])
    assert cloudpickle.loads(cloudpickle.dumps(sizes))([1, 2, 3]) == [2, 2, 1]


@pytest.mark.parametrize(
    "options",
    [{"max_size": 0}, {"max_size": 2.5}, {"max_wait": -1}, {"max_queue": 0}, {"length": 5}],
)
def test_a_bad_setting_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        sc.Batching(**options)


def test_a_number_is_not_taken_for_a_batching(cache):
    with pytest.raises(TypeError, match=r"Batching\(max_size=32\)"):
        cache.memoize_rows("xs", batch=32)


@pytest.mark.parametrize("key", [None, lambda chats: [chat[:] for chat in chats]])
def test_a_function_that_edits_its_rows_edits_each_once(cache, threads, key):
    @cache.memoize_rows("chats", key=key, batch=sc.Batching(max_size=3, max_wait=FOR_EVER))
    def prompt(chats):
        for chat in chats:
            chat.insert(0, "system")
        return [" ".join(chat) for chat in chats]

    answers = threads.map(prompt, [[[word]] for word in "abc"])
    assert answers == [["system a"], ["system b"], ["system c"]]


def test_rows_that_a_failed_batch_edited_are_run_again_as_they_came(cache, threads):
    @cache.memoize_rows("rows", batch=sc.Batching(max_size=2, max_wait=FOR_EVER))
    def invert(rows):
        numbers = [row.pop("n") for row in rows]
        return [1 / number for number in numbers]

    bad = threads.start(invert, [{"n": 0}])
    assert invert([{"n": 2}]) == [0.5]
    assert isinstance(bad.exception(), ZeroDivisionError)


def test_two_functions_may_call_each_other(cache, threads):
    both_running = threading.Barrier(2)

    def decorate(other):
        @cache.memoize_rows("ns", batch=sc.Batching(max_wait=0))
        def depth(ns):
            if ns == [2]:
                both_running.wait(DEADLINE)
            return [other()([n - 1])[0] + 1 if n else 0 for n in ns]

        return depth

    first, second = decorate(lambda: second), decorate(lambda: first)
    assert threads.map(lambda function: function([2]), [first, second]) == [[2], [2]]
