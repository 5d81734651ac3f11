"""Starts a one-node Ray that listens only on loopback, and contacts no other machine.

Ray's public options are not enough for that, so this file also uses Ray's internals.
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
# Ray keeps one auth token for the life of a process. By default it saves the token in HOME, but
# each start here has a new HOME, so the token is passed in the environment.
TOKEN = secrets.token_hex(32)


@contextlib.contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    """Starts Ray and connects this process to it. HOME is a scratch folder until the block ends."""

    def keep_grpc_on_loopback() -> None:  # Nested, so that Ray pickles it by value.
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
            # Despite the name, this applies on Linux. Without it, Ray replaces 127.0.0.1 with the
            # address of the interface that routes to the internet.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.callback(ray.shutdown)
        ray.init(
            address="local",
            num_cpus=cpus,
            resources={"TPU": 0},  # Otherwise Ray asks a metadata server for the TPU type.
            include_dashboard=False,
            object_store_memory=128 << 20,
            runtime_env={"worker_process_setup_hook": keep_grpc_on_loopback},
            _node_ip_address=HOST,
            _temp_dir=home,
        )
        yield
