"""A cluster is reached through any node, and one node's trouble is not the others'."""

import numpy as np
import pytest
from redis_servers import Cluster, certify
from waiting import eventually

REQUESTS = range(100)


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def fleet(cluster, fleet_on):
    cluster.wait_until_healthy()
    return fleet_on(cluster)


def fill(fleet):
    cache = fleet.host()
    for n in REQUESTS:
        cache.put(cache.key(n, model="m"), -n)
    assert cache.flush()


def hits(fleet, cache):
    cache.evict(len(cache))
    found = {n: fleet.get(cache, n) for n in REQUESTS}
    assert all(answer in (None, -n) for n, answer in found.items())
    return sum(answer is not None for answer in found.values())


def test_any_node_leads_to_all_the_entries(fleet, cluster, caplog):
    fill(fleet)
    assert all(fleet.names(node) for node in cluster.nodes)
    assert [hits(fleet, fleet.host(node.url)) for node in cluster.nodes] == [100] * 3
    assert caplog.text == ""


@pytest.mark.slow  # a new cluster takes 2 s to accept writes
def test_password_and_tls_reach_every_node(fleet_on, tmp_path):
    certificate = certify(tmp_path / "cluster.pem")
    with Cluster(password="open sesame", tls=certificate) as cluster:
        fleet, url = fleet_on(cluster), f"{cluster.url}?ssl_ca_certs={certificate}"
        with fleet.host(url, password="open sesame") as cache:
            for n in REQUESTS:
                fleet.put(cache, n, -n)
            assert all(fleet.names(node) for node in cluster.nodes)
            assert hits(fleet, cache) == 100
        with pytest.raises(PermissionError):
            fleet.host(url, password="another")


def test_batch_is_one_round_trip_a_node(fleet, cluster, round_trips):
    hosts, x = (fleet.host(), fleet.host()), np.arange(200)
    first, second = (h.memoize_rows("x", model="m", version=1)(lambda x: -x) for h in hosts)
    first(x)
    assert hosts[0].flush()
    second(x[:100])  # connects
    round_trips.clear()
    assert second(x).tolist() == (-x).tolist()
    assert sorted(round_trips) == sorted(node.port for node in cluster.nodes)
    assert hosts[1].stats().misses == 0


def test_invalidate_and_delete_reach_every_node(fleet):
    fill(fleet)
    here, there = fleet.host(), fleet.polling_host()
    assert all(here.delete(here.key(n, model="m")) for n in range(50))
    eventually(lambda: hits(fleet, there) == 50)
    here.invalidate("m")
    eventually(lambda: len(there) == 0)
    assert hits(fleet, there) == hits(fleet, fleet.host()) == 0


def test_database_other_than_zero_is_an_error_at_start_up(fleet, cluster):
    with pytest.raises(PermissionError, match=r"SELECT|DB index"):
        fleet.host(f"{cluster.url}/1")


def test_entry_is_found_while_its_slot_migrates_and_after(fleet, cluster, caplog):
    fill(fleet)
    cache = fleet.host()
    with cluster.migrating(fleet.names(cluster.nodes[0])[0]):
        assert hits(fleet, cache) == 100
        fill(fleet)
    assert hits(fleet, cache) == 100
    assert caplog.text == ""


def test_invalidations_pass_while_their_slot_migrates_and_after(fleet, cluster):
    here, there = fleet.host(), fleet.polling_host()

    def invalidation_passes():
        assert there.put(there.key("x", model="m"), "old")
        here.invalidate("m")
        assert here.flush()
        fleet.wait_for(there, "x", None)

    with cluster.migrating(fleet.invalidations_key()):
        invalidation_passes()
    invalidation_passes()


@pytest.mark.parametrize("fault", ["frozen", "dead"])
def test_failed_node_spares_the_others(fleet, cluster, fault):
    fill(fleet)
    victim = next(
        node for node in cluster.nodes if node is not cluster.holder(fleet.invalidations_key())
    )
    spared = len(REQUESTS) - len(fleet.names(victim))
    cache = fleet.polling_host(victim.url, timeout=0.1, sync_seconds=1)
    with getattr(victim, fault)():
        eventually(lambda: hits(fleet, cache) == spared)
        assert not cache.remote_stats().connected
    fleet.wait_until_connected(cache)
