"""A view stays intact for as long as any process holds it, and no longer costs room after."""

import os
import signal

import pytest
from processes import Child, Gate, in_child, isolated, parked, wait_until
from segments import SIZE, assert_pinned, assert_whole, borrow, get, is_answer, overwrite, put

import servecore as sc


@isolated
def test_view_survives_other_processes_unlinking_and_closing(name):
    cache = sc.Cache(SIZE, shared=name)
    view = borrow(cache, 3)
    cache.close()
    in_child(lambda: overwrite(sc.Cache(SIZE, shared=name)))
    assert sc.Cache.unlink(name)
    assert is_answer(view, 3)


@pytest.mark.parametrize("ending", ["drops", "closes", "exits", "is killed"])
@isolated
def test_parents_view_survives_a_child_that_inherited_it(name, ending):
    cache = sc.Cache(SIZE, shared=name)
    views = [borrow(cache, 3)]
    if ending == "is killed":
        parked(list).kill()
    else:
        in_child({"drops": views.clear, "closes": cache.close, "exits": list}[ending])
    assert_pinned(cache, name)
    overwrite(cache)
    assert is_answer(views.pop(), 3)
    assert_whole(cache, name)


@isolated
def test_inherited_view_survives_its_parent_dropping_it(name):
    cache, overwritten = sc.Cache(SIZE, shared=name), Gate()
    for _ in range(10):  # The parent may run first, before the child has done anything.
        views = [borrow(cache, 3)]

        def check(views=views):
            overwritten.wait()
            return is_answer(views[0], 3)

        child = Child(check)
        views.clear()
        overwrite(cache)
        overwritten.open()
        assert child.result()
    assert_whole(cache, name)


@isolated
def test_orphan_keeps_its_inherited_view_when_its_parent_is_killed(name):
    cache, overwritten = sc.Cache(SIZE, shared=name), Gate()

    def orphan(views):
        overwritten.wait()
        intact = is_answer(views.pop(), 3)
        assert put(cache, "intact", intact)
        signal.pause()

    def parent():
        views = [borrow(cache, 3)]
        Child(orphan, views)
        return views, borrow(cache, 7)

    parked(parent).kill()
    assert_pinned(cache, name)
    overwrite(cache)
    overwritten.open()
    wait_until(lambda: get(cache, "intact") is not None)
    assert get(cache, "intact") is True
    assert_whole(cache, name)


@pytest.mark.parametrize("reaped", [True, False])
@isolated
def test_views_of_a_killed_process_are_given_back(name, reaped):
    cache = sc.Cache(SIZE, shared=name)
    holder = parked(lambda: [borrow(cache, number) for number in range(3, 35, 4)])
    assert_pinned(cache, name)
    if reaped:
        holder.kill()
    else:
        os.kill(holder.pid, signal.SIGKILL)
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
    assert_whole(cache, name)


@isolated
def test_killed_process_that_had_borrowed_all_it_could_does_not_stop_lending(name):
    cache = sc.Cache(SIZE, shared=name)
    borrow(cache, 0)
    parked(lambda: [get(cache, 0, copy=False) for _ in range(5000)]).kill()
    assert is_answer(borrow(cache, 1), 1)


@isolated
def test_child_of_a_process_that_borrowed_all_it_could_keeps_its_views(name):
    cache, overwritten = sc.Cache(SIZE, shared=name), Gate()
    for number in range(0, 40, 4):
        borrow(cache, number)
    views = [
        (number, get(cache, number, copy=False)) for number in range(0, 40, 4) for _ in range(500)
    ]

    def check():
        overwritten.wait()
        return all(is_answer(view, number) for number, view in views)

    child = Child(check)
    views.clear()
    overwrite(cache)
    overwritten.open()
    assert child.result()
    assert_whole(cache, name)


@pytest.mark.parametrize("last", ["parent", "child", "grandchild"])
@isolated
def test_views_too_many_to_pin_again_last_until_every_heir_has_dropped_them(name, last):
    cache, dropped, overwritten = sc.Cache(SIZE, shared=name), Gate(), Gate()
    borrow(cache, 3)
    views = [get(cache, 3, copy=False) for _ in range(120)]  # over half of what can be lent

    def drop(who):
        if who == last:
            del views[1:]
        else:
            views.clear()
        dropped.open()

    def descendant(who):
        if who == "child":
            Child(descendant, "grandchild")
        drop(who)
        if who == last:
            overwritten.wait()
            assert put(cache, "intact", is_answer(views.pop(), 3))
        signal.pause()  # alive, and yet it keeps nothing

    Child(descendant, "child")
    drop("parent")
    dropped.wait(3)
    assert_pinned(cache, name)
    overwrite(cache)
    overwritten.open()
    if last == "parent":
        assert put(cache, "intact", is_answer(views.pop(), 3))
    wait_until(lambda: get(cache, "intact") is not None)
    assert get(cache, "intact") is True
    assert_whole(cache, name)


@isolated
def test_stopped_process_is_not_taken_for_dead(name):
    cache, borrowed, overwritten = sc.Cache(SIZE, shared=name), Gate(), Gate()

    def hold():
        view = borrow(cache, 3)
        borrowed.open()
        overwritten.wait()
        return is_answer(view, 3)

    holder = Child(hold)
    borrowed.wait()
    holder.stop()
    assert_pinned(cache, name)
    overwrite(cache)
    holder.resume()
    overwritten.open()
    assert holder.result()
