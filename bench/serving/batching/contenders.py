"""How each server is installed and started, and the layouts of processes that tuning tries.

No layout has more than two copies of the model. With a copy for each connection, the model that
sleeps would need no batching. Each peer has its own venv, with this environment's versions of the
models' libraries.
"""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from bench.harness import venvs
from bench.harness.processes import HOST
from bench.serving import triton
from bench.serving.batching import models, wire
from bench.serving.batching.traffic import Traffic

# Every server has `batch` (in requests), `wait_ms` and `instances`. Some have more.
Settings = dict[str, int]

CONFIG = """
backend: "python"
max_batch_size: {rows}
input {{ name: "x" data_type: {datatype} dims: {input_width} }}
output {{ name: "y" data_type: TYPE_FP32 dims: {output_width} }}
instance_group {{ kind: KIND_CPU count: {instances} }}
dynamic_batching {{ max_queue_delay_microseconds: {microseconds} }}
response_cache {{ enable: true }}
"""
CACHE_ROWS = 'parameters { key: "servecore.cache_rows" value { string_value: "true" } }'


@dataclass(frozen=True)
class Launch:
    traffic: Traffic
    settings: Settings
    folder: Path
    port: int


@dataclass(frozen=True)
class Contender:
    name: str
    command: Callable[[Launch], list[str]]
    endpoint: wire.Endpoint
    layouts: tuple[Settings, ...]  # the alternatives to one instance with the server's defaults
    install: Callable[[], None] = lambda: None  # raises PeerUnavailableError
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def has_cache(self) -> bool:
        return self.endpoint is wire.KSERVE


def copies(settings: Settings) -> int:
    return settings["instances"] * settings.get("workers", 1)


def write_repository(launch: Launch, extra_config: str = "") -> Path:
    (request,), settings = launch.traffic.requests(1, 0), launch.settings
    config = CONFIG.format(
        rows=settings["batch"] * len(request),
        datatype="TYPE_STRING" if request.dtype == object else "TYPE_FP32",
        input_width=request.shape[1],
        output_width=launch.traffic.output_width,
        instances=settings["instances"],
        microseconds=settings["wait_ms"] * 1000,
    )
    model = launch.folder / "repository" / wire.MODEL
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text(config + extra_config)
    shutil.copy(Path(__file__).with_name("triton_model.py"), model / "1" / "model.py")
    return model.parent


def servecore_command(launch: Launch) -> list[str]:
    repository = write_repository(launch, CACHE_ROWS if launch.traffic.rows_repeat else "")
    return [
        *(sys.executable, "-m", "servecore", "serve", f"--model-repository={repository}"),
        f"--cache-config=local,size={triton.CACHE_BYTES}",
        f"--http-address={HOST}",
        f"--http-port={launch.port}",
        "--max-queue-size=1024",  # more than the rows of all connections
        f"--workers={launch.settings.get('workers', 1)}",
    ]


def triton_command(launch: Launch) -> list[str]:
    threads = launch.settings.get("http_threads")
    flags = [f"--http-thread-count={threads}"] if threads else []
    return triton.command(write_repository(launch), launch.port, *flags)


def litserve_command(launch: Launch) -> list[str]:
    return [*run_app("litserve"), HOST, str(launch.port)]


def mosec_command(launch: Launch) -> list[str]:
    return [
        *run_app("mosec"),
        f"--address={HOST}",
        f"--port={launch.port}",
        f"--wait={launch.settings['wait_ms']}",
        "--timeout=600000",  # By default it gives up on a request after 3 s.
        "--log-level=error",
    ]


def run_app(peer: str) -> list[str]:
    return [str(venvs.BUILD / peer / "bin" / "python"), "-m", f"{__package__}.{peer}_app"]


def installer(
    home: Path, requirement: str, set_up: Callable[[], None] = lambda: None
) -> Callable[[], None]:
    def install() -> None:
        venvs.install(home, requirement, set_up)
        venvs.add_packages(home, requirement, models.PACKAGES)

    return install


OURS = Contender("servecore", servecore_command, wire.KSERVE, ({"instances": 2}, {"workers": 2}))
TRITON = Contender(
    "Triton",
    triton_command,
    wire.KSERVE,
    ({"instances": 2}, {"http_threads": 1}, {"instances": 2, "http_threads": 1}),
    installer(triton.HOME, triton.REQUIREMENT, triton.set_up_python_backend),
    triton.environment(),
)
LITSERVE = Contender(
    "LitServe",
    litserve_command,
    wire.Endpoint("/predict", wire.raw),
    ({"instances": 2}, {"instances": 2, "api_servers": 2}),
    installer(venvs.BUILD / "litserve", "litserve==0.2.19"),
)
MOSEC = Contender(
    "Mosec",
    mosec_command,
    wire.Endpoint("/inference", wire.raw),
    ({"instances": 2},),
    installer(venvs.BUILD / "mosec", "mosec==0.9.8"),
)
PEERS = (TRITON, LITSERVE, MOSEC)
