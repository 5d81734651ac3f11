"""The Ray that the other tests use listens only on loopback, and contacts no other machine."""

import os

from waiting import DEADLINE


def test_tasks_run_in_workers_that_listen_on_loopback(local_ray, listening_hosts):
    task = local_ray.remote(lambda: os.getpid()).remote()
    assert local_ray.get(task, timeout=DEADLINE) != os.getpid()
    hosts = listening_hosts(os.getpid())
    assert hosts
    assert all(host.is_loopback for host in hosts), hosts


def test_no_cloud_metadata_server_is_queried(local_ray, monkeypatch):
    from ray._common.usage import usage_lib

    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(1))
    usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    assert not asked
    assert not usage_lib.usage_stats_enabled()
