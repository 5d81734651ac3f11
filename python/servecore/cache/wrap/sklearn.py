"""Estimators with scikit-learn's interface, such as XGBoost's and LightGBM's."""

from collections.abc import Iterable
from numbers import Number
from typing import Any

import numpy as np

from servecore.cache.wrap.adapter import Adapter, Args, Kwargs, Plan, Uncached, bind, derives_from
from servecore.extras import imported, package_of

_LIBRARIES = {"sklearn", "xgboost", "lightgbm"}
_OPTIONS = {
    "return_std",
    *("output_margin", "iteration_range", "validate_features"),  # XGBoost
    *("raw_score", "start_iteration", "num_iteration", "pred_leaf", "pred_contrib"),  # LightGBM
}
# Their transform or score_samples draws random numbers, or looks at the whole batch.
# The sparse PCAs drop an axis if the batch has one row.
_BATCH_WISE = {
    *("BernoulliRBM", "IterativeImputer", "LabelBinarizer"),
    *("MiniBatchNMF", "NMF", "PatchExtractor", "MiniBatchSparsePCA", "SparsePCA"),
}
_OUTPUTS = "servecore.outputs"  # labels a list that has an array for each output, not for each row
_CONTAINERS = (list, tuple)
_LONG = 64


class EstimatorAdapter(Adapter):
    cached = (
        *("predict", "predict_proba", "predict_log_proba"),
        *("decision_function", "score_samples", "transform"),
    )

    @staticmethod
    def accepts(model: Any) -> bool:
        cls = type(model)
        is_estimator = hasattr(cls, "get_params") and hasattr(cls, "fit")
        return is_estimator and any(hasattr(cls, name) for name in EstimatorAdapter.cached)

    def plan(self, method: str, args: Args, kwargs: Kwargs) -> Plan:
        first = "raw_documents" if "raw_documents" in kwargs else "X"
        rows, options = bind(args, kwargs, (first,), _OPTIONS)
        if isinstance(rows, str) or not (hasattr(rows, "__len__") or hasattr(rows, "shape")):
            raise Uncached("its input is not a list, an array or a frame")
        parts = _parts(self.model)
        for part in parts:
            _check_part(part)
        is_foreign = any(package_of(type(part)) not in _LIBRARIES for part in parts)
        if is_foreign and _is_flat_numbers(rows):
            raise Uncached("its input may be the features of one row. Pass two dimensions")
        _check_rows(rows, method)
        function = getattr(self.model, method)

        def run(rows: Any) -> Any:
            output = function(rows, **options) if args else function(**{first: rows}, **options)
            if method == "transform":
                if isinstance(output, np.ndarray) and output.dtype.kind in "SU":
                    raise Uncached("the width of its strings depends on the batch")
            elif type(output) is list and output and hasattr(output[0], "ndim") and output[0].ndim:
                if is_foreign:
                    raise Uncached("its list may have an array for each row or for each output")
                return {_OUTPUTS: tuple(output)}
            return output

        sklearn = imported("sklearn")  # whose global settings choose the type of an output
        return Plan(rows, run, options | {"config": sklearn and sklearn.get_config()}, _finish)


def _finish(output: Any) -> Any:
    return list(output[_OUTPUTS]) if type(output) is dict and _OUTPUTS in output else output


def _parts(estimator: Any) -> list[Any]:
    """Return an estimator and those inside it, such as a pipeline's steps."""
    parts: list[Any] = []
    seen: set[int] = set()
    pending = [estimator]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) in (*_CONTAINERS, dict):
            pending += _items(value)
        elif _is_part(type(value)):
            parts.append(part := getattr(value, "__wrapped__", value))
            pending += _attributes(part)
    return parts


def _is_part(cls: type) -> bool:
    """A pipeline's step needs no base class, and no `get_params`."""
    return hasattr(cls, "fit") or (hasattr(cls, "transform") and package_of(cls) != "pandas")


def _attributes(part: Any) -> list[Any]:
    attributes = getattr(part, "__dict__", {})
    if package_of(type(part)) not in _LIBRARIES:
        return list(attributes.values())
    # These libraries keep what the user chose in public attributes. The private ones are their own
    # helpers, the dicts hold a search's candidates, and `estimators_` is a long list of clones.
    return [
        value
        for name, value in attributes.items()
        if name[0] != "_" and name != "estimators_" and type(value) is not dict
    ]


def _items(container: Any) -> Iterable[Any]:
    """A long container is skipped if it starts with plain data, as a vocabulary does."""
    items: Iterable[Any] = container.values() if type(container) is dict else container
    is_data = len(container) > _LONG and isinstance(next(iter(items)), str | Number)
    return () if is_data else items


def _check_part(part: Any) -> None:
    """Raise `Uncached` if it may sample, look across rows, or write to its input.

    Any estimator's predictions are taken to be row by row, as scikit-learn requires. Transformers
    from elsewhere often break that rule, with lags or ranks for example.
    """
    cls = type(part)
    name = cls.__name__
    if hasattr(cls, "transform"):
        owner = next(base for base in cls.__mro__ if "transform" in vars(base))
        # scikit-learn copies an inherited transform into each subclass, to support set_output.
        origin = getattr(vars(owner)["transform"], "__module__", None) or ""
        if not {package_of(owner), package_of(origin)} & _LIBRARIES:
            raise Uncached(f"{name}.transform may look across rows")
        if getattr(part, "copy", None) is False:
            raise Uncached(f"{name} has copy=False, and so writes to its input")
        if getattr(part, "input", None) in ("filename", "file"):
            raise Uncached(f"{name} reads files, whose contents may change")
        if any(base.__name__ in _BATCH_WISE for base in cls.__mro__):
            raise Uncached(f"{name} samples, or looks across rows")
    if hasattr(part, "inverse_func"):  # FunctionTransformer and TransformedTargetRegressor
        function = part.func if hasattr(cls, "transform") else part.inverse_func
        if function is not None and not (type(function) is np.ufunc and not function.signature):
            raise Uncached(f"the function in {name} may look across rows")
    strategy = getattr(part, "strategy", None)
    if strategy in ("stratified", "uniform") and derives_from(part, "sklearn", "DummyClassifier"):
        raise Uncached(f"{name} samples")


def _is_flat_numbers(rows: Any) -> bool:
    is_flat = type(rows) in _CONTAINERS or len(getattr(rows, "shape", ())) == 1
    return is_flat and any(isinstance(row, Number) for row in rows)


def _check_rows(rows: Any, method: str) -> None:
    """Raise `Uncached` if some of the rows alone would be converted to another dtype."""
    if type(rows) in _CONTAINERS:
        kinds = {
            frozenset(map(type, row))
            if type(row) in _CONTAINERS
            else (type(row), getattr(row, "dtype", None))
            for row in rows
        }
        if len(kinds) > 1:
            raise Uncached("its rows hold different types. Pass an array or a frame")
    elif method == "transform" and package_of(type(rows)) in ("polars", "pyarrow"):
        columns = (
            rows.get_columns() if hasattr(rows, "get_columns") else getattr(rows, "columns", [rows])
        )
        counts = (column.null_count for column in columns)
        if any(count() if callable(count) else count for count in counts):
            raise Uncached("a null changes the dtype of its whole column")
