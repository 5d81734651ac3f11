"""A view stays intact for as long as any process holds it, and no longer costs room after."""

import os
import signal

import pytest
from children import Fork, PipeSemaphore, fork_and_hold, in_fork, isolated
from segments import (
    SIZE,
    assert_no_capacity_lost,
    assert_pinned,
    borrow,
    get,
    is_answer,
    overwrite,
    put,
)
from waiting import eventually

import servecore as sc


@isolated
def test_view_survives_other_processes_unlinking_and_closing(name):
    cache = sc.Cache(SIZE, shared=name)
    view = borrow(cache, 3)
    cache.close()
    in_fork(lambda: overwrite(sc.Cache(SIZE, shared=name)))
    assert sc.Cache.unlink(name)
    assert is_answer(view, 3)


@pytest.mark.parametrize("ending", ["drops", "closes", "exits", "is killed"])
@isolated
def test_parents_view_survives_a_child_that_inherited_it(name, ending):
    cache = sc.Cache(SIZE, shared=name)
    views = [borrow(cache, 3)]
    if ending == "is killed":
        fork_and_hold(list).kill()
    else:
        in_fork({"drops": views.clear, "closes": cache.close, "exits": list}[ending])
    assert_pinned(cache, name)
    overwrite(cache)
    assert is_answer(views.pop(), 3)
    assert_no_capacity_lost(cache, name)


@isolated
def test_inherited_view_survives_its_parent_dropping_it(name):
    cache, overwritten = sc.Cache(SIZE, shared=name), PipeSemaphore()
    for _ in range(10):  # The parent may run first, before the child has done anything.
        views = [borrow(cache, 3)]

        def check(views=views):
            overwritten.acquire()
            return is_answer(views[0], 3)

        child = Fork(check)
        views.clear()
        overwrite(cache)
        overwritten.release()
        assert child.result()
    assert_no_capacity_lost(cache, name)


@isolated
def test_orphan_keeps_its_inherited_view_when_its_parent_is_killed(name):
    cache, overwritten = sc.Cache(SIZE, shared=name), PipeSemaphore()

    def orphan(views):
        overwritten.acquire()
        intact = is_answer(views.pop(), 3)
        assert put(cache, "intact", intact)
        signal.pause()

    def parent():
        views = [borrow(cache, 3)]
        Fork(orphan, views)
        return views, borrow(cache, 7)

    fork_and_hold(parent).kill()
    assert_pinned(cache, name)
    overwrite(cache)
    overwritten.release()
    eventually(lambda: get(cache, "intact") is not None)
    assert get(cache, "intact") is True
    assert_no_capacity_lost(cache, name)


@pytest.mark.parametrize("reaped", [True, False])
@isolated
def test_views_of_a_killed_process_are_given_back(name, reaped):
    cache = sc.Cache(SIZE, shared=name)
    holder = fork_and_hold(lambda: [borrow(cache, number) for number in range(3, 35, 4)])
    assert_pinned(cache, name)
    if reaped:
        holder.kill()
    else:
        os.kill(holder.pid, signal.SIGKILL)
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
    assert_no_capacity_lost(cache, name)


@isolated
def test_killed_process_that_had_borrowed_all_it_could_does_not_stop_lending(name):
    cache = sc.Cache(SIZE, shared=name)
    borrow(cache, 0)
    fork_and_hold(lambda: [get(cache, 0, copy=False) for _ in range(5000)]).kill()
    assert is_answer(borrow(cache, 1), 1)


@isolated
def test_child_of_a_process_that_borrowed_all_it_could_keeps_its_views(name):
    cache, overwritten = sc.Cache(SIZE, shared=name), PipeSemaphore()
    for number in range(0, 40, 4):
        borrow(cache, number)
    views = [
        (number, get(cache, number, copy=False)) for number in range(0, 40, 4) for _ in range(500)
    ]

    def check():
        overwritten.acquire()
        return all(is_answer(view, number) for number, view in views)

    child = Fork(check)
    views.clear()
    overwrite(cache)
    overwritten.release()
    assert child.result()
    assert_no_capacity_lost(cache, name)


@pytest.mark.parametrize("last", ["parent", "child", "grandchild"])
@isolated
def test_views_too_many_to_pin_again_last_until_every_descendant_has_dropped_them(name, last):
    cache, dropped, overwritten = sc.Cache(SIZE, shared=name), PipeSemaphore(), PipeSemaphore()
    borrow(cache, 3)
    views = [get(cache, 3, copy=False) for _ in range(120)]  # over half of what can be lent

    def drop(who):
        if who == last:
            del views[1:]
        else:
            views.clear()
        dropped.release()

    def descendant(who):
        if who == "child":
            Fork(descendant, "grandchild")
        drop(who)
        if who == last:
            overwritten.acquire()
            assert put(cache, "intact", is_answer(views.pop(), 3))
        signal.pause()  # alive, and yet it keeps nothing

    Fork(descendant, "child")
    drop("parent")
    dropped.acquire(3)
    assert_pinned(cache, name)
    overwrite(cache)
    overwritten.release()
    if last == "parent":
        assert put(cache, "intact", is_answer(views.pop(), 3))
    eventually(lambda: get(cache, "intact") is not None)
    assert get(cache, "intact") is True
    assert_no_capacity_lost(cache, name)


@isolated
def test_stopped_process_is_not_taken_for_dead(name):
    cache, borrowed, overwritten = sc.Cache(SIZE, shared=name), PipeSemaphore(), PipeSemaphore()

    def hold():
        view = borrow(cache, 3)
        borrowed.release()
        overwritten.acquire()
        return is_answer(view, 3)

    holder = Fork(hold)
    borrowed.acquire()
    holder.stop()
    assert_pinned(cache, name)
    overwrite(cache)
    holder.resume()
    overwritten.release()
    assert holder.result()
