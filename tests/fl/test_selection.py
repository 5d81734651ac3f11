"""The built-in selectors."""

from collections import Counter

import pytest

from servecore import fl


def reports(**fields):
    return {name: fl.Report(client_id=name, round=1, **given) for name, given in fields.items()}


def selected(strategies):
    return sorted(name for name, each in strategies.items() if each.action is fl.JOIN)


TEN = reports(**{name: {} for name in "abcdefghij"})


def test_a_random_fraction_depends_on_its_seed_and_the_round_alone():
    def picks(seed, given=TEN):
        return [selected(fl.RandomFraction(0.3, seed=seed)(n, given)) for n in range(1, 1001)]

    assert picks(1) == picks(1, dict(reversed(TEN.items()))) != picks(2)
    assert {len(picked) for picked in picks(1)} == {3}
    counts = Counter(name for picked in picks(1) for name in picked)
    assert all(240 < counts[name] < 360 for name in TEN)


def test_a_small_fraction_still_picks_enough():
    assert len(selected(fl.RandomFraction(0.01)(1, TEN))) == 1
    assert len(selected(fl.RandomFraction(0.01, at_least=4)(1, TEN))) == 4


def test_capacity_picks_the_strongest_and_the_rest_wait():
    given = reports(
        silent={},
        slow={"compute": 0, "bandwidth": 9},
        twin={"compute": 5, "bandwidth": 1},
        fast={"compute": 5, "bandwidth": 2},
    )
    assert selected(fl.ByCapacity(1)(1, given)) == ["fast"]
    assert fl.ByCapacity(3)(1, given)["silent"].action is fl.WAIT
    assert selected(fl.ByCapacity(2, by="bandwidth")(1, given)) == ["fast", "slow"]
    assert selected(fl.ByCapacity(1, by=lambda r: len(r.client_id))(1, given)) == ["silent"]
    assert len(selected(fl.ByCapacity(9)(1, given))) == 4


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="fraction must be above 0"):
        fl.RandomFraction(30)
    with pytest.raises(ValueError, match="by must be a function or one of"):
        fl.ByCapacity(1, by="speed")
