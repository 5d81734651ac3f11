"""Starting the server: Triton's command lines, the table of models, and what earlier ones left."""

import os
import signal
import tempfile
from pathlib import Path

import pytest
from waiting import eventually

import servecore as sc
from servecore.cache.shared import segment
from servecore.serve.process import shared_files
from servecore.serve.process.model_table import model_table

CACHE = "--cache-config=local,size=1MiB"
PYTHON = 'backend: "python"'
ROWS = 'max_batch_size: 2 parameters { key: "servecore.cache_rows" value { string_value: "1" } }'
TALKATIVE = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(8)
        return config

    def initialize(self, args):
        pb.Logger.log_verbose("a small detail")

    def execute(self, requests): ...
"""


@pytest.mark.parametrize(
    ("flags", "is_on"),
    [
        ("--log-verbose=1 --strict-model-config=true", True),
        ("--log-verbose true --disable-auto-complete-config", True),
        ("--log-verbose=0 --strict-model-config=false", False),
    ],
)
def test_a_stock_command_line(models, new_models, start, flags, is_on):
    models.write("configured", TALKATIVE, PYTHON)
    (other := new_models()).write("bare", TALKATIVE, None)
    server = start("--model-store", other.root, "--exit-on-error=false", *flags.split())
    client = server.client()
    assert client.get_model_config("configured")["max_batch_size"] == (0 if is_on else 8)
    assert client.is_model_ready("bare") is not is_on
    assert ("auto-completion is off" in server.stdout) is is_on
    assert ("a small detail" in server.stderr) is is_on


def test_the_table_says_what_is_cached(models, cache):
    models.scaling("plain", 1, config="")
    with sc.Repository(models.root) as without, sc.Repository(models.root, cache=cache) as unused:
        assert model_table(without).endswith("Cached: nothing, since there is no --cache-config")
        assert "Warning: there is a cache, but no loaded model uses it" in model_table(unused)
    models.scaling("rows", 1, config=ROWS)
    models.scaling("whole", 1)
    with sc.Repository(models.root, cache=cache) as repo:
        assert model_table(repo).splitlines()[-1] == "Cached: rows (by row), whole"


def test_the_next_start_removes_what_a_killed_server_left(models, start, tmp_path):
    models.scaling("m", 2)
    env = {"TMPDIR": str(tmp_path)}
    killed = start("--workers=2", CACHE, env=env)
    (cache,) = Path("/dev/shm").glob(f"*serve-{killed.process.pid}-*")
    (stats,) = tmp_path.glob("servecore-*")
    for number in signal.SIGSTOP, signal.SIGKILL:  # so that no worker sees its parent die
        os.killpg(killed.process.pid, number)
    eventually(lambda: not is_locked(stats) and not is_locked(cache))
    assert stats.exists()
    start(env=env)
    assert not cache.exists() and not stats.exists()


def is_locked(path):
    try:
        with shared_files._opened(path) as fd:
            return shared_files._is_locked(fd)
    except FileNotFoundError:  # another test's server has removed it
        return False


def test_a_live_servers_files_stay_though_its_pid_is_unknown_here(monkeypatch, tmp_path, stack):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with monkeypatch.context() as another_namespace:
        another_namespace.setattr(os, "getpid", lambda: 1 << 23)  # above any real pid
        name = stack.enter_context(shared_files.temporary_segment())
        stats = stack.enter_context(shared_files.temporary_stats_dir())
    (unrelated := tmp_path / "servecore-upload-1").mkdir()
    (abandoned := tmp_path / f"servecore-{segment.temporary_name()}").mkdir()  # with a live pid
    shared_files.remove_abandoned()
    assert name in segment.names() and stats.exists() and unrelated.exists()
    assert not abandoned.exists()
