"""A Ray of one node that listens on loopback alone, and contacts nothing else.

Ray's own options are not enough for that, so this leans on its internals.
"""

import contextlib
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants

HOST = "127.0.0.1"
# Ray keeps one token for a process's life. If it saved that in HOME, a second start would lack it.
TOKEN = secrets.token_hex(32)


@contextlib.contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    """Starts Ray and connects this process to it. HOME is a scratch folder until the block ends."""

    def keep_grpc_on_loopback() -> None:  # Nested, so that workers get it by value.
        """Each Serve replica binds a gRPC port on every interface, and has no option for it."""
        from ray._common import tls_utils

        add_port: Any = tls_utils.add_port_to_grpc_server
        tls_utils.add_port_to_grpc_server = lambda server, address: add_port(
            server, address.replace("[::]", HOST)
        )

    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        # Without this file, Ray queries three clouds' metadata servers even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "XDG_CACHE_HOME": os.getenv("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "RAY_AUTH_TOKEN": TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Or Ray, on Linux too, swaps 127.0.0.1 for the address that routes to a public server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.callback(ray.shutdown)
        ray.init(
            address="local",
            num_cpus=cpus,
            resources={"TPU": 0},  # A TPU's type would be asked of a metadata server too.
            include_dashboard=False,
            object_store_memory=128 << 20,
            runtime_env={"worker_process_setup_hook": keep_grpc_on_loopback},
            _node_ip_address=HOST,
            _temp_dir=home,
        )
        yield
