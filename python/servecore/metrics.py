"""Exports cache and repository statistics to Prometheus, with Triton's names, labels and units."""

from collections.abc import Callable, Iterator
from typing import Any

from servecore.cache import Cache, Stats
from servecore.extras import require
from servecore.models import Repository, RequestStats

__all__ = ["Collector"]

# prometheus-client appends _total to a counter's name, and Triton's names have no such suffix. So
# Triton's counters are exported untyped.
_COUNTER = "unknown"

_CACHE_METRICS: dict[str, tuple[str, str, Callable[[Stats], float]]] = {
    "nv_cache_num_entries": ("gauge", "Responses in the cache", lambda s: s.entries),
    "nv_cache_num_lookups": (_COUNTER, "Lookups in the cache", lambda s: s.lookups),
    "nv_cache_num_hits": (_COUNTER, "Lookups that hit", lambda s: s.hits),
    "nv_cache_num_misses": (_COUNTER, "Lookups that missed", lambda s: s.misses),
    "nv_cache_num_evictions": (_COUNTER, "Responses evicted", lambda s: s.evictions),
    "nv_cache_util": ("gauge", "The share of the cache in use, 0 to 1", lambda s: s.utilization),
    "nv_cache_lookup_duration": (_COUNTER, "Microseconds in lookups", lambda s: s.lookup_ns / 1e3),
    "nv_cache_insertion_duration": (_COUNTER, "Microseconds in puts", lambda s: s.insert_ns / 1e3),
}
_MODEL_METRICS: dict[str, tuple[str, str, Callable[[RequestStats], float]]] = {
    "nv_cache_num_hits_per_model": (_COUNTER, "Requests that hit", lambda s: s.hits),
    "nv_cache_num_misses_per_model": (_COUNTER, "Requests that missed", lambda s: s.misses),
    "nv_cache_hit_duration_per_model": (_COUNTER, "Microseconds in hits", lambda s: s.hit_ns / 1e3),
    "nv_cache_miss_duration_per_model": (
        _COUNTER,
        "Microseconds in the lookups and puts of misses",
        lambda s: s.miss_ns / 1e3,
    ),
    "nv_inference_request_success": (_COUNTER, "Requests answered", lambda s: s.successes),
    "nv_inference_request_duration_us": (
        _COUNTER,
        "Microseconds in requests that were answered",
        lambda s: s.success_ns / 1e3,
    ),
    "nv_inference_queue_duration_us": (
        _COUNTER,
        "Microseconds waiting",
        lambda s: s.queue_ns / 1e3,
    ),
    "nv_inference_compute_infer_duration_us": (
        _COUNTER,
        "Microseconds in the model",
        lambda s: s.compute_ns / 1e3,
    ),
    "nv_inference_count": (_COUNTER, "Rows that the model ran", lambda s: s.inferences),
    "nv_inference_exec_count": (_COUNTER, "Times that the model ran", lambda s: s.executions),
    "nv_inference_pending_request_count": ("gauge", "Requests that wait", lambda s: s.pending),
    "nv_model_load_duration_secs": ("gauge", "Seconds of the last load", lambda s: s.load_ns / 1e9),
}


class Collector:
    """Register this with any prometheus-client registry. It reads the counts at each scrape.

    The counts are totals over all worker processes if the cache is shared, and if the repository
    has a `stats_dir`.
    """

    def __init__(self, cache: Cache | None, repo: Repository | None = None) -> None:
        if not (isinstance(cache, Cache | None) and isinstance(repo, Repository | None)):
            raise TypeError(
                "Collector takes a servecore.Cache and a servecore.Repository, either of which may "
                f"be None; got {type(cache).__name__} and {type(repo).__name__}"
            )
        self._metric = require("prometheus_client", extra="serve").Metric
        self._cache, self._repo = cache, repo

    def collect(self) -> Iterator[Any]:
        if self._cache is not None and not self._cache.closed:
            yield from self._cache_metrics(self._cache.stats())
        if self._repo is not None:
            yield from self._model_metrics(self._repo.stats())

    def _cache_metrics(self, stats: Stats) -> Iterator[Any]:
        for name, (kind, meaning, read) in _CACHE_METRICS.items():
            metric = self._metric(name, meaning, kind)
            metric.add_sample(name, {}, read(stats))
            yield metric
        saved = self._metric("servecore_cache_saved_seconds", "Time that hits saved", "counter")
        saved.add_sample(f"{saved.name}_total", {}, stats.saved_ns / 1e9)
        yield saved

    def _model_metrics(self, found: dict[tuple[str, int], RequestStats]) -> Iterator[Any]:
        labelled = [
            ({"model": model.encode(errors="replace").decode(), "version": str(version)}, stats)
            for (model, version), stats in found.items()
        ]
        for name, (kind, meaning, read) in _MODEL_METRICS.items():
            metric = self._metric(name, meaning, kind)
            for labels, stats in labelled:
                metric.add_sample(name, labels, read(stats))
            yield metric
        failures = self._metric("nv_inference_request_failure", "Requests that failed", _COUNTER)
        for labels, stats in labelled:
            for reason, count in stats.failures.items():
                failures.add_sample(failures.name, labels | {"reason": reason}, count)
        yield failures
