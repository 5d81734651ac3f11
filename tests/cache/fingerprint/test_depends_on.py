"""`depends_on=` with plain Python objects and files."""

import argparse
import asyncio
import collections
import copy
import gc
import importlib
import pickle
import sqlite3
import sys
import threading
import types
import weakref

import cloudpickle
import numpy as np
import pytest
from waiting import DEADLINE

import servecore as sc


@pytest.fixture
def cache():
    with sc.Cache("4MiB") as cache:
        yield cache


def define(source, **names):
    """Run source code as a script, and return its globals."""
    names["__name__"] = "__main__"
    exec(source, names)
    return names


class Scaler:
    def __init__(self, scale):
        self.scale = scale


@pytest.mark.parametrize("rows", [False, True])
def test_answers_follow_the_contents_of_a_dependency(cache, rows):
    weights, calls = np.ones(100_000), []
    memoize = cache.memoize_rows if rows else cache.memoize

    @memoize(*["x"] * rows, depends_on=[weights])
    def predict(x):
        calls.append(x)
        return x * weights[-1]

    for last in (1, 1, 2, 2, 1):
        weights[-1] = last
        assert predict(np.ones(1)) == last
    assert len(calls) == 2


def test_a_rebound_closure_variable_is_seen(cache):
    scale = 2
    predict = cache.memoize(depends_on=[])(lambda x: x * scale)
    assert predict(1) == 2
    scale = 3
    assert predict(1) == 3


def test_a_closure_that_the_function_also_writes_to_is_still_watched(cache):
    model = Scaler(2)

    @cache.memoize(depends_on=[])
    def predict(x):
        model.mode = "eval"
        return x * model.scale

    assert [predict(1) for _ in range(3)] == [2, 2, 2]
    assert predict.cache_info().hits == 1  # the first call changed the model
    model.scale = 3
    assert predict(1) == 3


def test_counters_that_are_only_written_do_not_count(cache):
    count, by_input, tally = 0, {1: 0}, types.SimpleNamespace(calls=0)

    @cache.memoize(depends_on=[])
    def predict(x):
        nonlocal count
        count += 1
        by_input[x] += 1
        tally.calls += 1
        return x

    predict(1), predict(1)
    assert (count, by_input, tally.calls) == (1, {1: 1}, 1)


def test_a_function_that_changes_what_it_reads_is_not_cached_and_says_so_once(cache, caplog):
    history = []

    @cache.memoize(depends_on=[])
    def chat(text):
        history.append(text)
        return len(history)

    assert [chat("hi") for _ in range(5)] == [1, 2, 3, 4, 5]
    assert caplog.text.count("keep changing while it runs") == 1


def test_globals_and_helpers_are_followed(cache):
    script = define(
        "SCALE = {'by': 2}\n"
        "def helper(x): return x * SCALE['by']\n"
        "@cache.memoize(depends_on=[])\n"
        "def predict(x): return helper(x)",
        cache=cache,
    )
    assert script["predict"](1) == 2
    script["SCALE"]["by"] = 3
    assert script["predict"](1) == 3
    exec("def helper(x): return -x", script)
    assert script["predict"](1) == -1


def test_a_global_that_held_a_dependency_is_followed_to_its_successors(cache):
    class Other(Scaler):
        pass

    source = "@cache.memoize(depends_on=[model])\ndef predict(x): return x * model.scale"
    script = define(source, cache=cache, model=Scaler(1))
    assert script["predict"](1) == 1
    for model in (Scaler(2), Other(3), Other(4)):
        script["model"] = model
        assert script["predict"](1) == model.scale


def test_a_rewritten_file_is_seen(cache, tmp_path):
    path = tmp_path / "prompt.txt"
    read = cache.memoize(depends_on=[tmp_path])(lambda: path.read_text())
    for text in "abcab":
        path.write_text(text)
        assert read() == text
    assert read.cache_info().hits == 2


SHARED = """
@cache.memoize(depends_on=[model])
def predict(x):
    return x * model.scale
"""


def test_it_replaces_the_version_on_a_shared_cache(name):
    def run(source, scale):
        with sc.Cache("4MiB", shared=name) as cache:
            predict = define(source, cache=cache, model=Scaler(scale))["predict"]
            return predict(5), predict.cache_info().hits

    with sc.Cache("4MiB", shared=name):
        assert run(SHARED, 2) == (10, 0)
        assert run(SHARED.replace("    return", "    # Scale it.\n    return"), 2) == (10, 1)
        assert run(SHARED.replace("*", "+"), 2) == (7, 0)
        assert run(SHARED, 3) == (15, 0)


def scale_in_a_process(scale, name):
    with sc.Cache("4MiB", shared=name) as cache:
        predict = define(SHARED, cache=cache, model=Scaler(scale))["predict"]
        return predict(5), predict.cache_info().hits


def test_processes_share_answers(name, children):
    with sc.Cache("4MiB", shared=name):
        assert scale_in_a_process(2, name) == (10, 0)
        assert children.map(scale_in_a_process, [2, 3], name) == [(10, 1), (15, 0)]


def test_an_installed_application_is_read_and_not_taken_for_a_library(cache, tmp_path, monkeypatch):
    package = tmp_path / "site-packages/shop"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(
        "from shop.prices import price\n"
        "def build(cache): return cache.memoize(depends_on=[])(lambda: price())"
    )
    monkeypatch.syspath_prepend(package.parent)
    for price in (1, 22):
        (package / "prices.py").write_text(f"def price(): return {price}")
        importlib.invalidate_caches()
        try:
            assert importlib.import_module("shop").build(cache)() == price
        finally:
            del sys.modules["shop"], sys.modules["shop.prices"]


def test_nothing_is_stored_if_a_dependency_changes_during_the_call(cache):
    model, started, changed = Scaler(2), threading.Event(), threading.Event()

    @cache.memoize(depends_on=[model])
    def predict(x):
        started.set()
        assert changed.wait(DEADLINE)
        return x * model.scale

    thread = threading.Thread(target=predict, args=(1,))
    thread.start()
    assert started.wait(DEADLINE)
    model.scale = 3
    changed.set()
    thread.join(DEADLINE)
    model.scale = 2
    assert predict(1) == 2


def test_nothing_is_stored_if_a_dependency_changes_during_an_await(cache):
    model = Scaler(2)

    @cache.memoize(depends_on=[model])
    async def predict(x):
        await asyncio.sleep(0)
        return x * model.scale

    async def main():
        task = asyncio.create_task(predict(1))
        await asyncio.sleep(0)
        model.scale = 3
        assert await task == 3
        model.scale = 2
        assert [await predict(1), await predict(1)] == [2, 2]

    asyncio.run(main())
    assert predict.cache_info().hits == 1


@pytest.mark.parametrize("depends_on", [[], lambda self: [self.model], lambda self: [self]])
def test_instances_share_answers_only_if_their_contents_are_equal(cache, depends_on):
    class Service:
        def __init__(self, scale, offset):
            self.model, self.offset = Scaler(scale), offset

        def shift(self, x):
            return x + self.offset

        @cache.memoize(depends_on=depends_on)
        def predict(self, x):
            return self.shift(x * self.model.scale)

    first = Service(2, 0)
    assert [each.predict(1) for each in (first, Service(2, 0), Service(3, 0))] == [2, 2, 3]
    assert Service.predict.cache_info().hits == 1
    first.offset = 10
    assert first.predict(1) == 12
    first.model = Scaler(5)
    assert first.predict(1) == 15

    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None


def test_a_class_method_follows_its_class(cache):
    class Base:
        scale = 2

        @classmethod
        @cache.memoize(depends_on=[])
        def predict(cls, x):
            return x * cls.scale

    class Derived(Base):
        scale = 3

    assert (Base.predict(1), Derived.predict(1), Base.predict(1)) == (2, 3, 2)
    Base.scale = 4
    assert Base.predict(1) == 4


class Owner:
    def __init__(self, cache):
        self.model = Scaler(2)
        self.predict = cache.memoize(depends_on=[self.model])(self._predict)

    def _predict(self, x):
        return x * self.model.scale


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda owner: pickle.loads(pickle.dumps(owner)),
        lambda owner: pickle.loads(cloudpickle.dumps(owner)),
    ],
)
def test_a_copy_follows_its_own_dependencies(cache, clone):
    owner = Owner(cache)
    assert owner.predict(1) == 2
    twin = clone(owner)
    assert twin.predict(1) == 2
    twin.model.scale = 3
    assert (twin.predict(1), owner.predict(1)) == (3, 2)


def test_an_unreadable_closure_needs_a_version(cache):
    database = sqlite3.connect(":memory:")

    def query(x):
        return database.execute("select ?", [x]).fetchone()

    with pytest.raises(TypeError, match=r"query -> database: .* give memoize a version="):
        cache.memoize(depends_on=[])(query)(1)
    with pytest.raises(TypeError, match=r"cannot fingerprint depends_on\[0\]"):
        cache.memoize(depends_on=[database], version=1)(query)(1)
    assert cache.memoize(depends_on=[], version=1)(query)(1) == (1,)
    database.close()


def test_an_unreadable_attribute_is_an_error_and_is_not_passed_over(cache):
    class Service:
        def __init__(self):
            self.model, self.session = Scaler(1), (x for x in "ab")

        @cache.memoize(depends_on=lambda self: [self.model])
        def predict(self):
            return next(self.session)

    with pytest.raises(TypeError, match=r"cannot fingerprint self\.session: .* version="):
        Service().predict()


def test_mistakes_are_refused_at_decoration(cache):
    with pytest.raises(TypeError, match=r"takes a list, as in depends_on=\[model\]"):
        cache.memoize(depends_on=Scaler(1))
    with pytest.raises(TypeError, match="is not a method"):
        cache.memoize(depends_on=lambda self: [])(lambda x: x)
    with pytest.raises(ValueError, match="as text, and not as the file that it names"):
        cache.memoize(depends_on=[__file__])


def read_only_view():
    memory = bytearray(2)
    array = np.frombuffer(memory, np.uint8)
    array.flags.writeable = False
    return array, np.sum, lambda _: memory.__setitem__(0, 1)


# Each makes an object, a function that reads it, and a function that changes it in place.
IN_PLACE = {
    "object": lambda: (Scaler(1), lambda x: x.scale, lambda x: setattr(x, "scale", 2)),
    "arguments": lambda: (argparse.Namespace(k=1), lambda x: x.k, lambda x: setattr(x, "k", 2)),
    "nested": lambda: ({"a": [Scaler([1])]}, lambda x: x["a"][0].scale[0], set_nested),
    "order": lambda: (collections.OrderedDict(a=1, b=2), list, lambda x: x.move_to_end("a")),
    "set": lambda: ({1}, repr, lambda x: (x.clear(), x.add(1.0))),
    "large array": lambda: (np.zeros(100_000), np.sum, lambda x: x.fill(1)),
    "shape": lambda: (np.zeros(4), np.shape, lambda x: x.resize((2, 2), refcheck=False)),
    "strings": lambda: (np.array(["a"], "T"), list, lambda x: x.fill("b")),
    "read-only view": read_only_view,
}


def set_nested(tree):
    tree["a"][0].scale[0] = 2


@pytest.mark.parametrize("place", ["listed", "closure", "global"])
@pytest.mark.parametrize("make", IN_PLACE.values(), ids=IN_PLACE)
def test_a_change_in_place_is_seen(cache, make, place):
    thing, read, change = make()
    function = {
        "listed": define("f = lambda: globals()['get']()", get=lambda: read(thing)),
        "closure": {"f": lambda: read(thing)},
        "global": define("f = lambda: read(thing)", read=read, thing=thing),
    }[place]["f"]
    memoized = cache.memoize(depends_on=[thing] if place == "listed" else [])(function)
    old = memoized()
    assert (memoized(), memoized.cache_info().hits) == (old, 1)
    change(thing)
    assert memoized() == read(thing) != old


def test_what_is_beside_an_unreadable_global_still_counts(cache):
    source = (
        "def connect(database):\n"
        "    return lambda x: database.execute('select 2 * ?', [x]).fetchone()[0]\n"
        "query, TOOLS = connect(database), {'ids': (x for x in 'ab'), 'offset': 0}\n"
        "@cache.memoize(depends_on=[])\n"
        "def predict(x): return query(x) + TOOLS['offset']"
    )
    database = sqlite3.connect(":memory:")
    for old, new, expected in [("", "", 2), ("2 *", "3 *", 3), (": 0", ": 5", 7)]:
        script = define(source.replace(old, new), cache=cache, database=database)
        assert script["predict"](1) == expected
    database.close()


@pytest.mark.slow
def test_a_global_chain_counts_by_its_prompt(cache):
    source = (
        "from langchain_core.prompts import ChatPromptTemplate\n"
        "chain = ChatPromptTemplate.from_template(text) | (lambda p: p.to_messages()[0].content)\n"
        "@cache.memoize(depends_on=[])\n"
        "def ask(x): return chain.invoke({'x': x})"
    )
    for text, hits in [("Spell {x}", 0), ("Define {x}", 0), ("Spell {x}", 1)]:
        ask = define(source, cache=cache, text=text)["ask"]
        assert ask("cat") == text.format(x="cat")
        assert ask.cache_info().hits == hits
