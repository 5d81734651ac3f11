"""`servecore serve`, with Triton's flags."""

import argparse
import os
from collections import defaultdict
from typing import Any
from urllib.parse import quote

from servecore._core import POLICIES
from servecore.cache import Disk, Redis
from servecore.cache.size import parse_size
from servecore.cli import serve_grpc, serve_network
from servecore.cli.values import parse_boolean, parse_port, parse_positive

_SECRET_VARIABLE = "SERVECORE_CACHE_SECRET"
_DEFAULT_SIZE_WITH_TIER = "256MiB"
_CACHE_SETTINGS = {
    "local": ("size", "ttl", "policy"),
    "disk": ("path", "size"),
    "redis": ("host", "port", "user", "password", "db", "url"),
}


def add_to(commands: Any) -> None:
    about = "serve a model repository over HTTP and gRPC"
    parser = commands.add_parser("serve", help=about, description=about, allow_abbrev=False)
    parser.set_defaults(run=_run)

    def option(flag: str, metavar: str, meaning: str, **how: Any) -> None:
        shown = " (default: %(default)s)" if how.get("default") not in (None, []) else ""
        parser.add_argument(flag, metavar=metavar, help=meaning + shown, **how)

    many = {"action": "append", "default": []}
    boolean = {"type": parse_boolean, "nargs": "?", "const": True}
    parser.add_argument(
        "--model-repository",
        "--model-store",
        metavar="DIR",
        help="a folder of models; may be repeated",
        required=True,
        action="append",
    )
    modes = ("none", "poll", "explicit")
    option("--model-control-mode", "MODE", "none, poll or explicit", choices=modes, default="none")
    option(
        "--load-model", "NAME", "a model to load at start-up with explicit control, or *", **many
    )
    option("--repository-poll-secs", "SECONDS", "the time between polls", type=float, default=15)
    option(
        "--model-load-thread-count",
        "N",
        "how many models load at once",
        type=parse_positive,
        default=4,
    )
    option(
        "--cache-config",
        "KIND,NAME=VALUE",
        "local,size=N[,policy=learned], disk,path=DIR,size=N or redis,host=H,port=P; Redis needs "
        f"{_SECRET_VARIABLE}",
        **many,
    )
    option("--backend-config", "BACKEND,NAME=VALUE", "a backend's setting", **many)
    option(
        "--host-policy",
        "POLICY,cpu-cores=LIST",
        "the cores that a policy's instances run on",
        **many,
    )
    option(
        "--min-supported-compute-capability",
        "X.Y",
        "GPUs with a lower compute capability are not used",
        type=float,
        default=6.0,
    )
    option("--http-address", "HOST", "the address to listen on", default="127.0.0.1")
    option(
        "--http-port",
        "PORT",
        "the port to listen on; 0 picks a free port",
        type=parse_port,
        default=8000,
    )
    option(
        "--http-max-input-size",
        "BYTES",
        "the largest request body, both as sent and decompressed",
        default="64MiB",
    )
    option(
        "--max-queue-size",
        "N",
        "how many cache misses may wait or run, for each version in each worker",
        type=parse_positive,
        default=256,
    )
    option(
        "--max-execution-secs",
        "SECONDS",
        "a version is not ready while one of its batches has been running for longer",
        type=float,
    )
    option(
        "--workers", "N", "worker processes, which share one cache", type=parse_positive, default=1
    )
    option(
        "--strict-readiness",
        "BOOL",
        "report ready only if every model is ready",
        default=True,
        **boolean,
    )
    option(
        "--exit-on-error",
        "BOOL",
        "exit if a model fails to load at start-up",
        default=True,
        **boolean,
    )
    option(
        "--exit-timeout-secs",
        "SECONDS",
        "how long accepted requests may take to finish at shutdown",
        type=float,
        default=30,
    )
    option(
        "--allow-load-overrides",
        "BOOL",
        "let load requests include a config or files, which lets clients run any code",
        default=False,
        **boolean,
    )
    option(
        "--strict-model-config",
        "BOOL",
        "each model needs a config that names its backend, and auto_complete_config is not called",
        default=False,
        **boolean,
    )
    parser.add_argument(
        "--disable-auto-complete-config",
        action="store_true",
        help="the same as --strict-model-config=true",
    )
    option(
        "--log-verbose",
        "LEVEL",
        "above 0, also log debug messages, such as those of a model's log_verbose",
        type=_log_level,
        default=0,
    )
    serve_network.add_options(option, boolean)
    serve_grpc.add_options(option, boolean)


def _run(args: argparse.Namespace) -> int:
    from servecore.serve.process.pool import serve
    from servecore.serve.process.worker import Settings

    is_explicit = args.model_control_mode == "explicit"
    is_strict = args.strict_model_config or args.disable_auto_complete_config
    if args.workers > 1 and is_explicit:
        raise ValueError(
            "--workers cannot be used with --model-control-mode=explicit, since a load call would "
            "reach only one worker. Use poll."
        )
    if args.load_model and not is_explicit:
        raise ValueError("--load-model needs --model-control-mode=explicit")
    if not 0 <= args.exit_timeout_secs < 1e6:
        raise ValueError(f"--exit-timeout-secs must be 0 or more, not {args.exit_timeout_secs}")
    settings = Settings(
        host=args.http_address,
        port=args.http_port,
        workers=args.workers,
        exit_on_error=args.exit_on_error,
        exit_timeout=args.exit_timeout_secs,
        log_verbose=args.log_verbose > 0,
        cache=_cache_options(args.cache_config),
        repository={
            "path": args.model_repository,
            "auto_complete_config": not is_strict,
            "control": args.model_control_mode,
            "load_models": args.load_model,
            "poll_seconds": args.repository_poll_secs,
            "load_threads": args.model_load_thread_count,
            "backend_config": _grouped_settings("--backend-config", args.backend_config),
            "host_policies": _grouped_settings("--host-policy", args.host_policy),
            "min_compute_capability": args.min_supported_compute_capability,
            "max_execution_seconds": args.max_execution_secs,
        },
        app={
            "max_body": parse_size(args.http_max_input_size, "--http-max-input-size"),
            "max_queue": args.max_queue_size,
            "strict_readiness": args.strict_readiness,
            "allow_load_overrides": args.allow_load_overrides,
        },
        **serve_network.settings_from(args),
        **serve_grpc.settings_from(args),
    )
    return serve(settings)


def _log_level(text: str) -> int:
    return int(text) if text.isdecimal() else parse_boolean(text)


def _grouped_settings(flag: str, given: list[str]) -> dict[str, dict[str, str]]:
    """Parse GROUP,NAME=VALUE[,NAME=VALUE...]. A part with no "=" continues the previous value."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for text in given:
        group, *parts = text.split(",")
        if "=" in group or not parts or "=" not in parts[0]:
            raise ValueError(f"{flag} takes a name, a comma, and then SETTING=VALUE")
        for part in parts:
            if "=" in part:
                name, value = part.split("=", 1)
                found[group][name] = value
            else:
                found[group][name] += f",{part}"
    return dict(found)


def _cache_options(given: list[str]) -> dict[str, Any] | None:
    kinds = _grouped_settings("--cache-config", given)
    for kind, settings in kinds.items():
        if kind not in _CACHE_SETTINGS:
            raise ValueError(f"--cache-config starts with local, disk or redis, not {kind!r}")
        if not settings.keys() <= set(_CACHE_SETTINGS[kind]):
            # The message leaves out the unknown name, which may be part of a password.
            raise ValueError(f"--cache-config {kind} takes {', '.join(_CACHE_SETTINGS[kind])}")
    if not kinds:
        return None
    local = kinds.get("local", {})
    if "size" not in local and kinds.keys() == {"local"}:
        raise ValueError("--cache-config local needs size=N")
    size = parse_size(local.get("size", _DEFAULT_SIZE_WITH_TIER), "--cache-config local,size")
    options: dict[str, Any] = {"size": size, "ttl": float(local["ttl"]) if "ttl" in local else None}
    if "policy" in local:
        if local["policy"] not in POLICIES:
            raise ValueError(f"--cache-config local,policy must be {' or '.join(POLICIES)}")
        options["policy"] = local["policy"]
    if disk := kinds.get("disk"):
        if len(disk) < 2:
            raise ValueError("--cache-config disk needs path=DIR and size=N")
        options["disk"] = Disk(disk["path"], size=disk["size"])
    if redis := kinds.get("redis"):
        if not (secret := os.environb.get(_SECRET_VARIABLE.encode())):
            raise ValueError(
                f"--cache-config redis needs {_SECRET_VARIABLE}: 16 or more random characters that "
                "are the same on every host"
            )
        options |= {"remote": Redis(_url(redis), password=redis.get("password")), "secret": secret}
    return options


def _url(redis: dict[str, str]) -> str:
    if ("url" in redis) == ("host" in redis):
        raise ValueError("--cache-config redis needs either host= or url=")
    if "url" in redis:
        return redis["url"]
    host = f"[{redis['host']}]" if ":" in redis["host"] else redis["host"]
    user = quote(redis.get("user", ""), safe="")
    return f"redis://{user}@{host}:{redis.get('port', 6379)}/{redis.get('db', 0)}"
