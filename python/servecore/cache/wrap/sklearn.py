"""Estimators with scikit-learn's interface, such as XGBoost's and LightGBM's."""

from collections.abc import Iterator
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
_BATCH_WISE = {
    *("BernoulliRBM", "IterativeImputer", "LabelBinarizer"),
    *("MiniBatchNMF", "NMF", "PatchExtractor"),
}
_OUTPUTS = "servecore.outputs"  # labels a list that has an array for each output, not for each row
_CONTAINERS = (list, tuple)


def _is_estimator(value: Any) -> bool:
    return hasattr(type(value), "get_params") and hasattr(type(value), "fit")


class EstimatorAdapter(Adapter):
    cached = (
        *("predict", "predict_proba", "predict_log_proba"),
        *("decision_function", "score_samples", "transform"),
    )

    @staticmethod
    def accepts(model: Any) -> bool:
        methods = EstimatorAdapter.cached
        return _is_estimator(model) and any(hasattr(type(model), name) for name in methods)

    def plan(self, method: str, args: Args, kwargs: Kwargs) -> Plan:
        first = "raw_documents" if "raw_documents" in kwargs else "X"
        rows, options = bind(args, kwargs, (first,), _OPTIONS)
        parts = list(_parts(self.model))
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


def _parts(estimator: Any) -> Iterator[Any]:
    """Yield an estimator and those inside it, such as a pipeline's steps."""
    yield estimator
    attributes = getattr(estimator, "__dict__", {})
    # `estimators_` may be long, and holds only clones of what the other attributes hold.
    pending = [value for name, value in attributes.items() if name != "estimators_"]
    while pending:
        value = pending.pop()
        if type(value) in _CONTAINERS:
            if type(value) is tuple or (value and isinstance(value[0], _CONTAINERS)):
                pending += value
            else:
                pending += value if value and _is_estimator(value[0]) else ()
        elif _is_estimator(value):
            yield from _parts(getattr(value, "__wrapped__", value))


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
