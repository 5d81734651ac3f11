"""`servecore simulate`, against real caches that get the same requests."""

import gzip
import json
import random
import sys

import numpy as np
import pytest

import servecore as sc
from servecore.cache.trace import sampler, simulation
from servecore.cache.trace.format import RECORD, Totals, Trace, write_trace
from servecore.cli import main

KEYS = 6000
REQUESTS = random.Random(0).choices(range(KEYS), [1 / (n + 20) for n in range(KEYS)], k=30_000)
LOG = "".join(f"question {n}\n" for n in REQUESTS)
RESPONSE = np.zeros(384, np.float32)


def cost(n):
    return 0.001 if n % 10 else 0.1


def serve(cache):
    for n in REQUESTS:
        key = cache.key(f"question {n}", model="m")
        if cache.get(key) is None:
            cache.put(key, RESPONSE, cost=cost(n))
    return cache.stats()


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("simulate") / "traffic.trace"
    with sc.Cache("64MiB") as cache, cache.record(path):
        serve(cache)
    return path


@pytest.fixture
def write(tmp_path):
    def write(contents):
        (path := tmp_path / "file").write_bytes(contents)
        return path

    return write


@pytest.fixture
def simulate(capsys):
    def simulate(*arguments):
        assert main(["simulate", *map(str, arguments)]) == 0
        printed = capsys.readouterr()
        assert printed.err == ""
        return json.loads(printed.out) if "--json" in arguments else printed.out

    return simulate


@pytest.fixture
def refusal(capsys):
    def refusal(*arguments):
        assert main(["simulate", *map(str, arguments)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal


@pytest.mark.parametrize(("policy", "within"), [("lru", 1e-6), ("learned", 0.02)])
def test_figures_are_those_of_a_real_cache(simulate, trace, policy, within):
    for row in simulate(trace, "--sizes=512KiB,2MiB", "--json")["sizes"]:
        real = serve(sc.Cache(row["size"], policy=policy))
        saved = real.saved_ns / 1e9 / sum(map(cost, REQUESTS))
        expected = {"hit_rate": real.hit_rate, "compute_saved": saved}
        assert row[policy] == pytest.approx(expected, abs=within)


def test_default_sizes_reach_the_best_that_any_cache_can_do(simulate, trace):
    report = simulate(trace, "--json")
    best = 1 - len(set(REQUESTS)) / len(REQUESTS)
    assert (report["requests"], report["keys"]) == (len(REQUESTS), len(set(REQUESTS)))
    assert report["unlimited"]["hit_rate"] == report["sizes"][-1]["lru"]["hit_rate"] == best
    assert report["sizes"][-1]["size"] == report["recorded_size"] == 64 << 20
    assert report["enough"]["learned"] < report["enough"]["lru"] <= 16 << 20


def test_table_marks_where_memory_stops_paying(simulate, trace):
    lines = simulate(trace, "--sizes=1MiB,16MiB,64MiB").splitlines()
    assert lines[0].startswith("30,000 requests for ")
    assert [line.split("%")[-1].strip() for line in lines[-3:]] == [
        "",
        "more memory stops paying for lru and learned",
        "recorded at this size",
    ]
    assert "stops paying" not in simulate(trace, "--sizes=64KiB,1MiB")


def test_flat_stretch_below_a_cliff_is_not_where_memory_stops_paying():
    assert simulation.enough_size([1, 2, 4, 8, 16], [0, 0, 0, 0.9, 0.9], best=0.9) == 8
    assert simulation.enough_size([1, 2, 4], [0, 0, 0], best=0.9) is None


def test_terminal_gets_a_progress_bar(trace, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["simulate", str(trace), "--sizes=1MiB"]) == 0
    assert "] 1/2 replays" in capsys.readouterr().err


@pytest.mark.slow
def test_plot_is_an_image(simulate, trace, tmp_path):
    simulate(trace, "--plot", tmp_path / "sizes.png")
    assert (tmp_path / "sizes.png").read_bytes().startswith(b"\x89PNG")


def test_log_predicts_a_real_cache(simulate, write):
    report = simulate(write(LOG.encode()), "--response-size=1536", "--sizes=1MiB", "--json")
    real = serve(sc.Cache("1MiB")).hit_rate
    expected = {"hit_rate": real, "compute_saved": real}
    assert report["sizes"][0]["lru"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    "log", [b"a\nb\na\n", b"a\r  \rb\ra", b"\xef\xbb\xbfa\r\n\r\nb\r\na", b"\xe9\nb\n\xe9\n\n"]
)
def test_log_is_read_as_people_save_it(simulate, write, log):
    report = simulate(write(log), "--response-size=4KiB", "--json")
    assert (report["requests"], report["keys"]) == (3, 2)


def test_sample_of_a_log_is_close_to_all_of_it(simulate, refusal, write, monkeypatch):
    arguments = write(LOG.encode()), "--response-size=1536", "--json"
    full = simulate(*arguments, "--sizes=4MiB")
    monkeypatch.setattr(sampler, "MIN_KEYS", 1000)
    monkeypatch.setattr("servecore.cli.simulate.DEFAULT_MAX_SIZE", "640KiB")
    sampled = simulate(*arguments, "--sizes=4MiB")
    assert (sampled["sample_rate"], sampled["requests"]) == (0.5, len(REQUESTS))
    assert sampled["sizes"][0]["lru"] == pytest.approx(full["sizes"][0]["lru"], abs=0.02)
    assert "too few" in refusal(*arguments, "--sizes=1MiB")


@pytest.mark.parametrize("response_size", [1536, 4 << 20])
def test_cache_larger_than_memory_is_scaled_down(simulate, write, monkeypatch, response_size):
    log, size = write(LOG.encode()), 2400 * (response_size + 256)
    small = simulate(log, "--response-size=1536", f"--sizes={2400 * 1792}", "--json")
    monkeypatch.setattr(simulation, "_MAX_STORE", 3 << 20)
    large = simulate(log, f"--response-size={response_size}", f"--sizes={size}", "--json")
    assert large["sizes"][0]["lru"] == pytest.approx(small["sizes"][0]["lru"], abs=0.03)


def test_entries_expire_by_the_traces_clock(simulate, tmp_path):
    records = np.zeros(10, RECORD)
    records["granules"], records["at_ms"], records["ttl_ms"] = 4, np.arange(10) * 1000, 4500
    with open(tmp_path / "trace", "wb") as file:
        write_trace(Trace(records=records, sample_shift=0, totals=Totals(10)), file)
    assert simulate(tmp_path / "trace", "--json")["sizes"][-1]["lru"]["hit_rate"] == 0.8


@pytest.mark.parametrize(
    ("contents", "options", "cause"),
    [
        (b"", [], "is empty"),
        (b"a\n", [], "give --response-size"),
        (b"\n\n", ["--response-size=1"], "no requests"),
        (b"a\n", ["--response-size=big"], "--response-size must be from 0B"),
        (b"a\n", ["--response-size=1", "--sizes=1"], "--sizes must be from 16KiB"),
        (gzip.compress(b"a\n", mtime=0), ["--response-size=1"], "compressed"),
        ("a\n".encode("utf-16"), ["--response-size=1"], "UTF-16"),
    ],
)
def test_bad_log_is_refused_with_the_cause(refusal, write, contents, options, cause):
    assert cause in refusal(write(contents), *options)


def test_bad_trace_is_refused_with_the_cause(refusal, write, trace):
    good = trace.read_bytes()
    assert "cut short" in refusal(write(good[:-1]))
    assert "cut short" in refusal(write(good[:20]))
    assert "format 2" in refusal(write(good[:16] + b"\2" + good[17:]))
    assert "impossible" in refusal(write(good[:-20] + b"\xff" * 20))
    assert "is for a log" in refusal(trace, "--response-size=1")
