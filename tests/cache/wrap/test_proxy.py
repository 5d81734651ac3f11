"""What `wrap` returns stands in for the model."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import redis_servers
from waiting import DEADLINE

import servecore as sc

X = np.arange(12.0).reshape(6, 2)


class Scaling:
    """A scikit-learn-style estimator that needs no library."""

    def __init__(self, factor=1.0):
        self.factor = factor

    def get_params(self, deep=True):
        return {"factor": self.factor}

    def fit(self, X, y, sample_weight=None):
        self.factor = float(np.mean(y))
        return self

    def predict(self, X):
        """Scale the sum of each row."""
        return np.sum(X, axis=1) * self.factor


class Unreadable(Scaling):
    def __init__(self, factor=1.0):
        super().__init__(factor)
        self.native = (row for row in X)  # a generator cannot be read


def test_attributes_are_the_models(cache):
    model = Scaling(2.0)
    wrapped = cache.wrap(model)
    wrapped.label = "new"
    assert vars(wrapped) == vars(model) == {"factor": 2.0, "label": "new"}
    del wrapped.label
    assert not hasattr(model, "label") and not hasattr(wrapped, "transform")
    assert isinstance(wrapped, Scaling) and wrapped.__wrapped__ is model
    assert (repr(wrapped), dir(wrapped), hash(wrapped)) == (repr(model), dir(model), hash(model))
    assert wrapped == model and wrapped != Scaling(2.0)


def test_it_has_only_the_special_methods_that_the_model_has(cache):
    class Steps(Scaling):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return "ab"[index]

        def __call__(self, value):
            return value * self.factor

    plain, steps = cache.wrap(Scaling()), cache.wrap(Steps(3.0))
    assert (len(steps), list(steps), steps[1], steps(2)) == (2, ["a", "b"], "b", 6.0)
    assert plain and not callable(plain) and not hasattr(plain, "__len__")


def test_methods_look_like_the_models(cache):
    wrapped = cache.wrap(Scaling())
    assert wrapped.predict == wrapped.predict
    assert wrapped.predict.__doc__ == "Scale the sum of each row."
    assert list(inspect.signature(wrapped.fit).parameters) == ["X", "y", "sample_weight"]
    assert wrapped.fit(X, [3]) is wrapped
    assert pickle.loads(pickle.dumps(wrapped.predict))(X[:1]) == [3.0]


def test_a_change_through_either_object_is_seen(cache, check):
    model = Scaling()
    wrapped = cache.wrap(model)
    assert check(wrapped.predict, X[:4]) == (0, 4)
    assert check(wrapped.predict, X=X) == (4, 2)
    wrapped.fit(X, [2])
    assert check(wrapped.predict, X) == (0, 6)
    model.factor = 3.0
    assert check(wrapped.predict, X) == (0, 6)
    wrapped.factor = 1.0
    assert check(wrapped.predict, X) == (6, 0)


def test_a_fit_that_writes_into_a_large_array_is_seen(cache, check):
    class Table(Scaling):
        def partial_fit(self):
            self.factor[:] += 1

        def predict(self, X):
            return X[:, 0] + self.factor[-1]

    wrapped = cache.wrap(Table(np.zeros(100_000)))
    check(wrapped.predict, X)
    wrapped.partial_fit()
    assert check(wrapped.predict, X) == (0, 6)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_has_its_own_model_and_the_same_cache(cache, check, duplicate):
    wrapped = cache.wrap(Scaling())
    check(wrapped.predict, X)
    other = duplicate(wrapped)
    assert check(other.predict, X) == (6, 0)
    other.fit(X, [5])
    assert wrapped.factor == 1.0
    assert check(other.predict, X) == (0, 6)


def test_wrapping_again_wraps_the_same_model(cache):
    model = Scaling()
    assert cache.wrap(cache.wrap(model)).__wrapped__ is model


def test_it_has_its_models_fingerprint(cache):
    model = Scaling()
    wrapped = cache.wrap(model)
    total = cache.memoize(depends_on=[wrapped])(lambda: wrapped.predict(X).sum())
    assert sc.fingerprint(wrapped) == sc.fingerprint(model)
    assert total() == total() == 66
    model.factor = 2.0
    assert total() == 132


def test_the_name_is_for_stats_and_invalidate(cache, check):
    named, unnamed = cache.wrap(Scaling(), model="ranker"), cache.wrap(Scaling())
    check(named.predict, X)
    check(unnamed.predict, X[:2])
    assert (cache.stats("ranker").misses, cache.stats("Scaling").misses) == (6, 2)
    cache.invalidate("ranker")
    assert (check(named.predict, X), check(unnamed.predict, X[:2])) == ((0, 6), (2, 0))


def test_ttl_is_passed_on(cache, check):
    wrapped = cache.wrap(Scaling(), ttl=1e-9)
    assert check(wrapped.predict, X) == check(wrapped.predict, X) == (0, 6)


def test_an_audit_finds_rows_that_depend_on_each_other(cache):
    class Centring(Scaling):
        def predict(self, X):
            return X[:, 0] - X[:, 0].mean()

    wrapped = cache.wrap(Centring(), audit=1)
    wrapped.predict(X)
    with pytest.warns(sc.AuditWarning, match="Centring"):
        wrapped.predict(X[:2])


@pytest.mark.parametrize("model", [len, Scaling, "a name", None, object()])
def test_anything_else_is_refused(cache, model):
    with pytest.raises(TypeError, match=r"cannot wrap .* SentenceTransformer.*memoize_rows"):
        cache.wrap(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"version": 1}, "needs model="), ({"ttl": -1}, "ttl"), ({"audit": 2}, "audit")],
)
def test_bad_options_are_refused_at_once(cache, options, message):
    with pytest.raises(ValueError, match=message):
        cache.wrap(Scaling(), **options)


def test_a_version_stands_for_contents_that_cannot_be_read(cache, check):
    with pytest.raises(TypeError, match=r"Unreadable, because model.native .* model= and version="):
        cache.wrap(Unreadable())
    first, second = (cache.wrap(Unreadable(), model="m", version=1) for _ in range(2))
    assert (check(first.predict, X), check(second.predict, X)) == ((0, 6), (6, 0))
    first.fit(X, [2])
    second.factor = 3.0
    assert check(first.predict, X) == check(second.predict, X) == (0, 6)
    assert check(first.predict, X) == (6, 0)


def test_an_answer_from_during_a_change_is_not_stored_under_the_version(cache, check):
    class Interrupted(Scaling):
        during_predict = during_fit = staticmethod(lambda: None)

        def fit(self, X, y):
            super().fit(X, y)
            self.during_fit()

        def predict(self, X):
            self.during_predict()
            return super().predict(X)

    first, second, third = (cache.wrap(Interrupted(), model="m", version=1) for _ in range(3))
    first.__wrapped__.during_fit = lambda: first.predict(X)
    first.fit(X, [2])
    second.__wrapped__.during_predict = lambda: second.fit(X, [3])
    assert second.predict(X[:1]) == [3.0]
    assert check(third.predict, X) == (0, 6)


def test_the_features_of_one_row_are_not_taken_for_rows(cache, check):
    class OneOrMany(Scaling):
        def predict(self, X):
            return np.cumsum(X, axis=-1)

    wrapped = cache.wrap(OneOrMany())
    assert check(wrapped.predict, [1, 2]) == check(wrapped.predict, np.array([2, 1])) == (0, 0)
    assert check(wrapped.predict, [[1, 2]]) == (0, 1)


def test_a_model_that_becomes_unreadable_still_answers(cache, check, caplog):
    wrapped = cache.wrap(Scaling())
    wrapped.native = Unreadable().native
    assert check(wrapped.predict, X) == check(wrapped.predict, X) == (0, 0)
    (record,) = caplog.records
    assert "Scaling.predict is not cached" in record.message and "native" in record.message


def test_an_output_that_cannot_be_cached_is_computed_once(cache, capsys):
    class Total(Scaling):
        def predict(self, X):
            print("ran")
            return float(X.sum())

    wrapped = cache.wrap(Total())
    assert wrapped.predict(X) == 66
    assert capsys.readouterr().out == "ran\n"
    assert wrapped.predict(X[[1, 1]]) == 10
    assert len(cache) == 0


def test_the_models_error_is_about_the_callers_rows(cache, capsys):
    class Strict(Scaling):
        def predict(self, X):
            print(len(X))
            if X.max() > 10:
                raise ValueError(f"row {X.argmax() // 2} is too large")
            return X[:, 0]

    wrapped = cache.wrap(Strict())
    with pytest.raises(ValueError, match="row 5"):
        wrapped.predict(X)
    assert capsys.readouterr().out == "6\n"
    wrapped.predict(X[:3])
    with pytest.raises(ValueError, match="row 5"):
        wrapped.predict(X)


def test_an_unpickled_wrapper_finds_the_answers_in_a_shared_cache(name):
    with sc.Cache("1MiB", shared=name) as cache:
        wrapped = cache.wrap(Scaling(2.0))
        wrapped.predict(X)
        assert pickle.loads(pickle.dumps(wrapped)).predict(X[:1]) == [2.0]
        assert cache.stats().hits == 1


def test_hosts_share_answers_through_redis(stack):
    server = stack.enter_context(redis_servers.Server())
    redis = sc.Redis(server.url, timeout=DEADLINE)
    first, second = (
        stack.enter_context(sc.Cache("1MiB", remote=redis, secret="sixteen byte key"))
        for _ in range(2)
    )
    first.wrap(Scaling(2.0)).predict(X)
    assert first.flush(DEADLINE)
    assert second.wrap(Scaling(3.0)).predict(X[:1]) == [3.0]
    assert second.wrap(Scaling(2.0)).predict(X[:1]) == [2.0]
    assert second.remote_stats().hits == 1
