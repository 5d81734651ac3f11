"""Builds the protocol's reports on a repository: metadata, configs, the index and statistics."""

from typing import Any

from servecore.errors import InvalidConfig
from servecore.models import Repository, RequestStats
from servecore.models.config import with_defaults
from servecore.models.config.types import Config
from servecore.models.lifecycle.states import Version
from servecore.models.repository.repository import ready_versions
from servecore.models.repository.roots import folder_of, model_names
from servecore.serve.datatypes import protocol_name

Report = dict[str, Any]

_PLATFORMS = {"onnxruntime": "onnxruntime_onnx", "pytorch": "pytorch_libtorch"}


def metadata(repo: Repository, name: str, version: Version) -> Report:
    with repo.acquire(name, version) as held:
        config, number = held.model.config, held.version
    ready = ready_versions(repo, name)
    backend = config.get("backend", "")
    return {
        "name": name,
        "versions": [str(v) for v in (ready if version is None else [number])],
        "platform": config.get("platform") or _PLATFORMS.get(backend, backend),
        "inputs": _tensors(config, "input"),
        "outputs": _tensors(config, "output"),
    }


def config(repo: Repository, name: str, version: Version) -> Report:
    with repo.acquire(name, version) as held:
        found = repo.config(name, version) | {"instance_group": held.model.instance_groups}
    if found.get("version_policy", {}) in ({}, {"latest": {}}):
        found["version_policy"] = {"latest": {"num_versions": 1}}
    return with_defaults(found)


def index(repo: Repository) -> list[Report]:
    """Return a row for each known version, and a row for each model that has no known version."""
    states, failures, rows = repo.states(), repo.failures(), list[Report]()
    for name in sorted({*model_names(*repo.paths), *states}):
        for version, known in states.get(name, {}).items():
            row = {"name": name, "version": str(version), "state": known.state.name}
            rows.append(row | ({"reason": known.reason} if known.reason else {}))
        if not states.get(name):
            reason = failures.get(name)
            try:
                folder_of(repo.paths, name)
            except InvalidConfig as error:
                reason = str(error)
            rows.append(
                {"name": name} | ({"state": "UNAVAILABLE", "reason": reason} if reason else {})
            )
    return rows


def statistics(repo: Repository, name: str | None, version: Version) -> Report:
    found = repo.stats()
    if name is not None:
        with repo.acquire(name, version) as held:
            found = {
                key: stats
                for key, stats in found.items()
                if key[0] == name and (version is None or key[1] == held.version)
            }
    return {"model_stats": [_model_statistics(*key, stats) for key, stats in found.items()]}


def _tensors(config: Config, kind: str) -> list[Report]:
    batch = [-1] if config.get("max_batch_size") else []
    return [
        {
            "name": entry["name"],
            "datatype": protocol_name(entry["data_type"]),
            "shape": [*batch, *map(int, entry.get("dims", []))],
        }
        for entry in config.get(kind, [])
    ]


def _model_statistics(name: str, version: int, stats: RequestStats) -> Report:
    computed = stats.successes - stats.hits
    durations = {
        "success": (stats.successes, stats.success_ns),
        "fail": (sum(stats.failures.values()), stats.failure_ns),
        "queue": (stats.successes, stats.queue_ns),
        "compute_input": (computed, 0),
        "compute_infer": (computed, stats.compute_ns),
        "compute_output": (computed, 0),
        "cache_hit": (stats.hits, stats.hit_ns),
        "cache_miss": (stats.misses, stats.miss_ns),
    }
    return {
        "name": name,
        "version": str(version),
        "last_inference": int((stats.last_request or 0) * 1000),
        "inference_count": stats.inferences,
        "execution_count": stats.executions,
        "inference_stats": {kind: {"count": n, "ns": ns} for kind, (n, ns) in durations.items()},
        "response_stats": {},
        "batch_stats": [
            {
                "batch_size": size,
                "compute_input": {"count": count, "ns": 0},
                "compute_infer": {"count": count, "ns": ns},
                "compute_output": {"count": count, "ns": 0},
            }
            for size, (count, ns) in stats.batches.items()
        ],
        "memory_usage": [],
    }
