"""Wrapped scikit-learn, XGBoost and LightGBM estimators, against their own answers."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import NMF, SparsePCA
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import VarianceThreshold
from sklearn.linear_model import (
    BayesianRidge,
    LogisticRegression,
    Ridge,
    RidgeClassifier,
    SGDRegressor,
)
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PowerTransformer,
    StandardScaler,
)
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import all_estimators, get_tags
from waiting import LONG_DEADLINE

import servecore as sc

X = np.random.default_rng(0).random((40, 4))
Y = np.arange(40) % 3
FRAME = pd.DataFrame(X, columns=list("abcd"), index=range(100, 140))
FORMS = {
    "array": lambda rows: X[rows],
    "float32": lambda rows: X[rows].astype(np.float32),
    "list": lambda rows: X[rows].tolist(),
    "pandas": lambda rows: FRAME.iloc[rows],
    "polars": lambda rows: pl.DataFrame(X[rows], schema=list("abcd"), orient="row"),
    "csr": lambda rows: sparse.csr_matrix(X[rows]),
}
ALL = list(range(40))


def check_batches(check, method, form=FORMS["array"], **options):
    """A single row, a miss of one row, duplicates, and all hits in another order."""
    assert check(method, form([2]), **options) == (0, 1)
    assert check(method, form([0, 2]), **options) == (1, 1)
    assert check(method, form([1, 0, 1, 3, 4]), **options)[0] >= 1
    assert check(method, form([4, 3, 2, 1, 0, 0]), **options) == (6, 0)
    assert check(method, form([3]), **options) == (1, 0)


@pytest.mark.parametrize("form", FORMS)
def test_each_method_and_form_of_input(cache, check, form):
    labels = np.array(["a", "bb", "ccc"])[Y]
    wrapped = cache.wrap(LogisticRegression().fit(FORMS[form](ALL), labels))
    for name in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        check_batches(check, getattr(wrapped, name), FORMS[form])


def test_texts(cache, check):
    texts = [f"text number {number} of {number % 3}00" for number in ALL]
    wrapped = cache.wrap(make_pipeline(TfidfVectorizer(), LogisticRegression())).fit(texts, Y)
    check_batches(check, wrapped.predict_proba, lambda rows: [texts[row] for row in rows])
    check_batches(check, wrapped.predict, lambda rows: pd.Series(texts).iloc[rows])
    check_batches(check, cache.wrap(wrapped[0]).transform, lambda rows: [texts[r] for r in rows])
    assert len(wrapped) == 2


def test_a_vectorizer_that_reads_files_goes_straight_through(cache, check, tmp_path):
    (file := tmp_path / "text").write_text("cat rain")
    wrapped = cache.wrap(TfidfVectorizer(input="filename")).fit([str(file)])
    for text in ("cat", "rain"):
        file.write_text(text)
        assert check(wrapped.transform, [str(file)]) == (0, 0)


def test_a_frame_of_mixed_columns(cache, check):
    frame = FRAME.assign(city=np.array(["Oslo", "Lima", "Pune"])[Y], count=ALL)
    columns = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["city"]), remainder="passthrough"
    )
    wrapped = cache.wrap(columns).fit(frame)
    check_batches(check, wrapped.transform, lambda rows: frame.iloc[rows])
    wrapped.set_output(transform="pandas")
    check_batches(check, wrapped.transform, lambda rows: frame.iloc[rows])


def test_the_global_output_setting_is_in_the_key(cache, check):
    wrapped = cache.wrap(StandardScaler().fit(X))
    check_batches(check, wrapped.transform)
    for library in ("pandas", "polars"):
        with sklearn.config_context(transform_output=library):
            check_batches(check, wrapped.transform)


def test_a_list_of_outputs_is_not_taken_for_rows(cache, check):
    wrapped = cache.wrap(DecisionTreeClassifier().fit(X, np.c_[Y, Y % 2]))
    assert check(wrapped.predict_proba, X[[0, 1]]) == (0, 2)
    assert check(wrapped.predict_proba, X[[1, 0]]) == (2, 0)


def test_known_options_are_in_the_key(cache, check):
    wrapped = cache.wrap(BayesianRidge().fit(X, Y))
    check_batches(check, wrapped.predict)
    check_batches(check, wrapped.predict, return_std=True)
    assert check(wrapped.predict, X, True) == (0, 0)


@pytest.mark.parametrize(
    "rows", [X[:0], [], X[0], None, "text"], ids=lambda rows: type(rows).__name__
)
def test_bad_input_gets_the_models_own_error(cache, rows):
    model = Ridge().fit(X, Y)
    with pytest.raises(ValueError) as bare:
        model.predict(rows)
    with pytest.raises(ValueError) as wrapped:
        cache.wrap(model).predict(rows)
    assert str(wrapped.value) == str(bare.value)


def test_a_refit_of_the_bare_model_is_seen(cache, check):
    model = SGDRegressor(random_state=0)
    wrapped = cache.wrap(model)
    for _ in range(3):
        model.partial_fit(X, Y)
        assert (check(wrapped.predict, X), check(wrapped.predict, X)) == ((0, 40), (40, 0))


@pytest.mark.parametrize("options", [{}, {"model": "m", "version": 1}])
def test_clones_are_wrapped_and_never_get_each_others_answers(cache, check, options):
    wrapped = cache.wrap(Ridge(alpha=2).fit(X, Y), **options)
    check(wrapped.predict, X)
    other = clone(wrapped)
    assert other.alpha == 2 and not hasattr(other, "coef_")
    assert check(other.fit(X, -Y).predict, X) == (0, 40)
    scores = [cross_val_score(each, X, Y, cv=2) for each in (wrapped, Ridge(alpha=2))]
    np.testing.assert_allclose(*scores)


def test_as_steps_of_a_pipeline_in_a_search(cache, check, alike):
    def search(wrap):
        steps = make_pipeline(wrap(StandardScaler()), wrap(LogisticRegression()))
        grid = {"logisticregression__C": [0.1, 10]}
        return GridSearchCV(steps, grid, cv=2, scoring="neg_log_loss").fit(X, Y)

    cached, bare = search(cache.wrap), search(lambda step: step)
    alike(cached.predict_proba(X), bare.predict_proba(X))
    hits = cache.stats().hits
    alike(cached.predict_proba(X), bare.predict_proba(X))
    assert cache.stats().hits == hits + 80
    outer = cache.wrap(cached)
    check(outer.predict, X)
    assert check(outer.predict, X) == (40, 0)


def centre(values):
    return values - values.mean(axis=0)


class Centring(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.fitted_ = True
        return self

    def transform(self, X):
        return centre(X)


class PlainCentring:
    """A step with no base class."""

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return centre(X)


class Router(BaseEstimator):
    def fit(self, X, y):
        self._routes = {"none": None, "all": [None, make_pipeline(Centring(), Ridge()).fit(X, y)]}
        self._routes["back"] = self
        return self

    def predict(self, X):
        return self._routes["all"][1].predict(X)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(PlainCentring(), Ridge()),
        Router(),
        DummyClassifier(strategy="uniform", random_state=0),
        DummyClassifier(strategy="stratified", random_state=0),
        make_pipeline(FunctionTransformer(centre), Ridge()),
        make_pipeline(make_column_transformer((Centring(), [0, 1])), Ridge()),
        make_pipeline(NMF(2, tol=0.1), Ridge()),
        TransformedTargetRegressor(func=centre, inverse_func=centre, check_inverse=False),
        GridSearchCV(DummyClassifier(random_state=0), {"strategy": ["uniform"]}, cv=2),
    ],
    ids=["plain", "dict", "uniform", "stratified", "function", "own", "NMF", "target", "search"],
)
def test_sampling_and_batch_wise_models_go_straight_through(cache, check, caplog, model):
    wrapped = cache.wrap(model.fit(X, Y))
    assert check(wrapped.predict, X) == check(wrapped.predict, X[:5]) == (0, 0)
    assert len(caplog.records) == 1


def test_the_advice_for_a_step_of_your_own_works(cache, alike):
    pipeline = make_pipeline(FunctionTransformer(lambda rows: rows * 2), Ridge())
    predict = cache.memoize_rows("X", depends_on=[pipeline])(pipeline.predict)
    for y in (Y, -Y):
        pipeline.fit(X, y)
        for rows in (X[:3], X):
            alike(predict(rows), pipeline.predict(rows))
    assert predict.cache_info().hits == 6


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "model",
    [
        RidgeClassifier(),
        MLPClassifier(2, max_iter=1),
        make_pipeline(PowerTransformer(), Ridge()),
        HistGradientBoostingClassifier(max_iter=2, categorical_features=[4]),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_librarys_private_helpers_do_not_stop_caching(cache, check, model):
    table = np.c_[X, Y]
    check_batches(check, cache.wrap(model.fit(table, Y)).predict, lambda rows: table[rows])


def test_a_transform_that_drops_an_axis_for_one_row_goes_straight_through(cache, check):
    transform = cache.wrap(SparsePCA(2, max_iter=1).fit(X)).transform
    assert check(transform, X[:3]) == check(transform, X[:1]) == (0, 0)


def test_an_iterator_goes_straight_through_unread(cache, caplog):
    wrapped = cache.wrap(TfidfVectorizer()).fit(["cat", "rain"])
    assert wrapped.transform(iter(["cat"])).toarray().tolist() == [[1, 0]]
    assert "not a list, an array or a frame" in caplog.text


def test_an_elementwise_function_is_cached(cache, check):
    check_batches(check, cache.wrap(FunctionTransformer(np.log1p).fit(X)).transform)


def test_a_transform_in_place_still_writes_to_its_input(cache):
    wrapped = cache.wrap(StandardScaler(copy=False).fit(X))
    for rows in (X.copy(), X.copy()):
        assert wrapped.transform(rows) is rows


def test_rows_that_set_each_others_dtype_go_straight_through(cache, check):
    wrapped = cache.wrap(VarianceThreshold().fit([[1, 2], [3, 4]]))
    assert check(wrapped.transform, [[1, 2], [3, 4.5]]) == (0, 0)
    assert check(wrapped.transform, [[1, 2]]) == (0, 1)
    frame = pl.DataFrame({"a": [1, 2, None], "b": [3, 4, 5]})
    wrapped.fit(frame)
    assert check(wrapped.transform, frame) == (0, 0)
    assert check(wrapped.transform, frame[:2]) == (0, 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_estimator_in_scikit_learn(cache, check):
    methods = ("predict", "predict_proba", "decision_function", "score_samples", "transform")
    cached = set()
    for name, cls in all_estimators():
        try:
            model = cls().fit(X, np.c_[Y, Y % 2] if "MultiTask" in name else Y)
            names = [each for each in methods if hasattr(model, each)]
            for each in names:
                getattr(model, each)(X[:1])
        except Exception:  # it needs arguments, or another kind of data
            continue
        if not names or name == "BernoulliRBM" or get_tags(model).input_tags.pairwise:
            continue
        wrapped = cache.wrap(model)
        for each in names:
            for rows in ([2], [0, 2], [1, 0, 1, 3, 4], [4, 3, 2, 1, 0, 0]):
                try:
                    hits, _ = check(getattr(wrapped, each), X[rows])
                except AssertionError as error:
                    raise AssertionError(f"{name}.{each}") from error
            if hits == 6:
                cached.add(name)
    assert len(cached) > 130


BOOSTED = {
    "xgboost.XGBClassifier": [{}, {"output_margin": True}, {"iteration_range": (0, 2)}],
    "xgboost.XGBRegressor": [{}],
    "lightgbm.LGBMClassifier": [
        {},
        {"raw_score": True},
        {"pred_leaf": True},
        {"pred_contrib": True},
    ],
    "lightgbm.LGBMRegressor": [{}, {"num_iteration": 2}, {"pred_leaf": True}],
}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["array", "pandas", "csr", "categories"])
@pytest.mark.parametrize("name", BOOSTED)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_boosted_trees(cache, check, name, form):
    library, _, cls = name.partition(".")
    settings = {"verbose": -1, "min_child_samples": 2}
    if library == "xgboost":
        settings = {"enable_categorical": True}
    model = getattr(__import__(library), cls)(n_estimators=4, n_jobs=1, **settings)
    frame = FRAME.assign(city=pd.Categorical(np.array(["Oslo", "Lima", "Pune"])[Y]))
    form = FORMS.get(form, lambda rows: frame.iloc[rows])
    wrapped = cache.wrap(model).fit(form(ALL), Y)
    for options in BOOSTED[name]:
        check_batches(check, wrapped.predict, form, **options)
    if "Classifier" in name:
        check_batches(check, wrapped.predict_proba, form)
    model.fit(form(ALL), Y[::-1])
    check_batches(check, wrapped.predict, form)
    assert clone(wrapped).get_params()["n_estimators"] == 4
    if library == "xgboost" and "Regressor" in name:
        assert check(wrapped.predict, form(ALL), base_margin=X[:, 0]) == (0, 0)


WORKER = """
import sys, numpy as np, servecore as sc, xgboost, lightgbm
from sklearn.ensemble import RandomForestRegressor

X = np.random.default_rng(0).random((8, 2))
with sc.Cache("1MiB", shared=sys.argv[1]) as cache:
    for cls in (RandomForestRegressor, xgboost.XGBRegressor, lightgbm.LGBMRegressor):
        for y in (X[:, 0], X[:, 0] + int(sys.argv[2])):
            model = cls(n_estimators=2, random_state=0, n_jobs=1).fit(X, y)
            assert np.array_equal(cache.wrap(model).predict(X), model.predict(X))
"""


@pytest.mark.slow
def test_processes_share_the_answers_of_equal_fits_only(name):
    with sc.Cache("1MiB", shared=name) as cache:
        for seed in "12":
            command = sys.executable, "-c", WORKER, name, seed
            environment = os.environ | {"PYTHONHASHSEED": seed}
            subprocess.run(command, env=environment, check=True, timeout=LONG_DEADLINE)
        assert (cache.stats().hits, cache.stats().misses) == (3 * 8, 9 * 8)


def test_concurrent_callers_share_a_batch(cache, threads, alike, monkeypatch):
    bare, sizes, decide = LogisticRegression().fit(FRAME, Y), [], LogisticRegression.predict

    def predict(self, X):
        sizes.append(len(X))
        return decide(self, X)

    monkeypatch.setattr(LogisticRegression, "predict", predict)
    batch = sc.Batching(max_size=6, max_wait=LONG_DEADLINE)
    model, frames = cache.wrap(bare, model="m", version=1, batch=batch), [FRAME[:1], FRAME[1:6]]
    answers = threads.map(model.predict, frames)
    assert sizes == [6]
    alike(answers, [bare.predict(frame) for frame in frames])


def test_a_batched_row_that_the_model_refuses_fails_only_its_caller(cache, threads, alike):
    bare = LogisticRegression().fit(X, Y)
    model = cache.wrap(bare, batch=sc.Batching(max_size=2, max_wait=LONG_DEADLINE))
    bad = threads.start(model.predict, np.full((1, 4), np.nan))
    alike(model.predict(X[:1]), bare.predict(X[:1]))
    assert "NaN" in str(bad.exception())
