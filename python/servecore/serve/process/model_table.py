"""The table of models that the server prints when it starts."""

import contextlib

from servecore.errors import ModelNotFound, ModelUnavailable
from servecore.models import Repository
from servecore.serve import reports

_NOTHING_CACHED = (
    "Warning: there is a cache, but no loaded model uses it. To cache a model's answers, add "
    "response_cache { enable: true } to its config.pbtxt."
)


def model_table(repo: Repository) -> str:
    """Return a row for each version, and then a line that says which models are cached."""
    rows = [("Model", "Version", "Status")]
    for row in reports.index(repo):
        if "state" in row:
            reason = f": {' '.join(row['reason'].split())}" if "reason" in row else ""
            rows.append((row["name"], row.get("version", ""), row["state"] + reason))
    name, version = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{row[0]:<{name}}  {row[1]:<{version}}  {row[2]}" for row in rows]
    text = "\n".join([*lines, _cache_line(repo)])
    return text.encode(errors="backslashreplace").decode()  # a folder's name may be any bytes


def _cache_line(repo: Repository) -> str:
    if repo.cache is None:
        return "Cached: nothing, since there is no --cache-config"
    cached = []
    for name in repo.live_states(strict=True):
        with contextlib.suppress(ModelNotFound, ModelUnavailable), repo.acquire(name) as held:
            if held.model.row_site is not None:
                cached.append(f"{name} (by row)")
            elif held.model.cache is not None:
                cached.append(name)
    return f"Cached: {', '.join(cached)}" if cached else _NOTHING_CACHED
