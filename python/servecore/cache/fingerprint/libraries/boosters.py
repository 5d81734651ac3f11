"""The boosters of XGBoost and LightGBM, whose trees are behind a native handle."""

import json
from typing import Any

from servecore.cache.fingerprint.walk import Mode, Readers, Walk, combine


def _read_trees(walk: Walk, booster: Any) -> bytes:
    walk.snapshot.probe(booster.num_boosted_rounds)
    walk.snapshot.probe(booster.attributes)
    learner = json.loads(booster.save_config())["learner"]
    device = learner["generic_param"]["device"].partition(":")[0]
    attributes = walk.named(walk.attributes(booster, ("handle",)).items(), Mode.HELD)
    return combine(bytes(booster.save_raw()), device, attributes)


def _read_xgboost(walk: Walk, booster: Any) -> bytes:
    # `load_model` and `set_param` keep the handle, and these are the cheapest signs of them.
    walk.snapshot.probe(_gains, booster)
    walk.snapshot.probe(booster.save_config)
    return _read_trees(walk, booster)


def _gains(booster: Any) -> object:
    try:
        return booster.get_score(importance_type="total_gain")
    except ValueError:  # a linear model has no gains, and is small
        return booster.save_raw()


def _read_xgboost_estimator(walk: Walk, estimator: Any) -> bytes:
    """Its `load_model` and `set_params` also replace attributes, so its check can be cheaper."""
    attributes = walk.attributes(estimator)
    booster = attributes.pop("_Booster", None)
    trees = b"" if booster is None else _read_trees(walk, booster)
    return combine(trees, walk.named(attributes.items(), Mode.HELD))


def _read_lightgbm(walk: Walk, booster: Any) -> bytes:
    walk.snapshot.probe(booster.num_trees)
    attributes = walk.attributes(booster)  # `model_from_string` replaces the handle
    kept = [(name, attributes[name]) for name in ("best_iteration", "pandas_categorical")]
    return combine(booster.model_to_string(num_iteration=-1), walk.named(kept, Mode.HELD))


READERS: Readers = {
    "xgboost.Booster": _read_xgboost,
    "xgboost.XGBModel": _read_xgboost_estimator,
    "lightgbm.Booster": _read_lightgbm,
}
