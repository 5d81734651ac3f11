"""The Ray that the other tests run on keeps to this machine."""

import os


def test_tasks_run_in_workers_that_listen_on_loopback(local_ray, listening_hosts):
    assert local_ray.get(local_ray.remote(lambda: os.getpid()).remote(), timeout=60) != os.getpid()
    hosts = listening_hosts(os.getpid())
    assert hosts
    assert all(host.is_loopback for host in hosts), hosts


def test_no_cloud_is_asked_who_we_are(local_ray, monkeypatch):
    from ray._common.usage import usage_lib

    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(1))
    usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    assert not asked
    assert not usage_lib.usage_stats_enabled()
