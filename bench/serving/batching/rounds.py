"""Rounds of load in which servers take turns, and the tuning that is made of such rounds.

Tuning has two steps. It compares a server's layouts of processes, and then other waits and
batch sizes on the best layout. Each candidate is a server of its own, started afresh.
"""

import random
import sys
from collections.abc import Sequence

from bench.harness.timing import require
from bench.serving.batching import wrk
from bench.serving.batching.contenders import Contender, Settings, copies
from bench.serving.batching.server import Server, start
from bench.serving.batching.traffic import Rounds, Traffic

# A server's first requests have these seeds, and its rounds have those that follow.
CHECK_SEED, WARM_UP_SEED, FIRST_ROUND_SEED = range(3)


def take_turns(servers: Sequence[Server], traffic: Traffic, rounds: Rounds) -> list[wrk.Result]:
    """Returns each server's medians. All get the same requests, in a new order every round."""
    results: dict[Server, list[wrk.Result]] = {server: [] for server in servers}
    warm_up = traffic.requests(max(rounds.requests // 16, 4), WARM_UP_SEED)
    for server in servers:
        with server.resumed(), server.load(warm_up, rounds.seconds / 4, wrk.CONNECTIONS) as load:
            load.run()
    rng = random.Random(0)
    for seed in round_seeds(rounds):
        requests = traffic.requests(rounds.requests, seed)
        for server in rng.sample(servers, len(servers)):
            with server.resumed(), server.load(requests, rounds.seconds, wrk.CONNECTIONS) as load:
                results[server].append(load.run())
                name = server.contender.name
                require(traffic.rows_repeat or not server.hits(), f"{name} counts no hits")
    return [wrk.median(each) for each in results.values()]


def round_seeds(rounds: Rounds) -> range:
    return range(FIRST_ROUND_SEED, FIRST_ROUND_SEED + rounds.count)


def untuned(traffic: Traffic) -> Settings:
    return {"batch": traffic.batch_sizes[0], "wait_ms": traffic.waits_ms[0], "instances": 1}


def tune(contender: Contender, traffic: Traffic) -> Settings:
    """Returns the settings with the highest throughput, and prints what each one reached."""

    def best_of(candidates: list[Settings]) -> Settings:
        with start(contender, traffic, candidates) as servers:
            rates = [result.per_second for result in take_turns(servers, traffic, traffic.tuning)]
        for settings, rate in zip(candidates, rates, strict=True):
            print(f"  {contender.name} {describe(settings)}: {rate:,.1f}/s", file=sys.stderr)
        return candidates[rates.index(max(rates))]

    best = untuned(traffic)
    if not traffic.uses_all_cores:
        layouts = [best, *(best | layout for layout in contender.layouts)]
        # Copies of the model share the connections, so each can fill only its part of a batch.
        best = best_of([each | {"batch": each["batch"] // copies(each)} for each in layouts])
    waits = [best | {"wait_ms": wait} for wait in traffic.waits_ms]
    sizes = [best | {"batch": size} for size in traffic.batch_sizes if size != best["batch"]]
    best = best_of(waits + sizes)
    print(f"{contender.name} is timed with {describe(best)}", file=sys.stderr)
    return best


def describe(settings: Settings) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())
