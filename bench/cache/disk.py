"""The disk tier, beside diskcache, joblib and LangChain's embeddings cache.

A line of prose has an embedding of 384 floats. Every time includes making the key, and our memory
tier is too small to help. Lines are asked for in random order, from files in the page cache.

diskcache is at its fastest: the text is its key, its values are raw bytes, and it neither tracks
uses nor verifies what it reads. It is timed with and without one transaction around each batch, and
also as it is usually used, with pickled arrays. "SQLite alone" runs only our query, on our file.
"""

import contextlib
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diskcache  # type: ignore[import-untyped]
import joblib
import numpy as np
from langchain_classic.embeddings import CacheBackedEmbeddings
from langchain_classic.storage import LocalFileStore
from langchain_core.embeddings import FakeEmbeddings
from numpy.typing import NDArray

import servecore as sc
from bench.harness.table import Row, Timing, byte_size, duration, overhead, speed_up
from bench.harness.timing import Round, Snippet, compare, fastest, interleave, require
from corpus import python_reference_lines
from servecore.cache.tiers.disk import entries
from servecore.cache.tiers.disk.database import Database
from servecore.cache.tiers.disk.folder import Folder

WIDTH, BATCH = 384, 256
FEW, BULK, MANY = 10_000, 100_000, 1_000_000
MEMORY = "128KiB"
GET = "answer = cache.get(cache.key(request, model='m'))"

_LINES = python_reference_lines()
_VECTORS = np.random.default_rng(0).random((1009, WIDTH), dtype=np.float32)
computed = 0

Vectors = NDArray[np.float32]


def line(number: int) -> str:
    return f"{number} {_LINES[number % len(_LINES)]}"


def embed(texts: list[str]) -> Vectors:
    global computed
    computed += len(texts)
    return _VECTORS[[int(text[: text.index(" ")]) % len(_VECTORS) for text in texts]]


def embed_one(text: str) -> Vectors:
    return embed([text])[0]  # type: ignore[no-any-return]


def batches(count: int) -> Iterator[list[str]]:
    for start in range(0, count, BATCH):
        yield [line(number) for number in range(start, min(start + BATCH, count))]


def open_cache(folder: Path, memory: str = MEMORY) -> sc.Cache:
    return sc.Cache(memory, disk=sc.Disk(folder, size="10GiB"))


def by_rows(cache: sc.Cache) -> Callable[[list[str]], Vectors]:
    return cache.memoize_rows("texts", version=1)(embed)


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from hits(folder)
        yield from bulk_writes(folder)
        yield from many_entries(folder)
        yield memory_hit(folder)


def random_round(code: str, names: dict[str, Any], *, rows: int = 0, among: int = FEW) -> Round:
    """Each round asks for other lines: 64 single ones, or one batch of `rows`."""
    snippet, rng = Snippet(code, names | {"np": np}), random.Random(code)

    def draw() -> list[Any]:
        texts = [line(number) for number in rng.sample(range(among), rows or 64)]
        return [texts] if rows else texts

    request = draw()[0]
    expected = embed(request) if rows else embed_one(request)
    require(np.array_equal(snippet.answer(request), expected), f"{code} is correct")

    def run() -> float:
        requests, before = draw(), computed
        seconds = snippet.timer(requests).timeit(1) / len(requests)
        require(computed == before, f"{code} finds every line")
        return seconds

    return run


def hits(folder: Path) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        table = stack.enter_context(diskcache.Cache(folder / "table"))
        pickles = stack.enter_context(diskcache.Cache(folder / "pickles"))
        caches = [stack.enter_context(open_cache(folder / name)) for name in ("get", "one", "rows")]
        cache = caches[0]
        store = LocalFileStore(folder / "langchain")
        chain = CacheBackedEmbeddings.from_bytes_store(
            FakeEmbeddings(size=WIDTH), store, key_encoder="blake2b"
        )
        names = {
            "cache": cache,
            "one": caches[1].memoize(version=1)(embed_one),
            "rows": by_rows(caches[2]),
            "table": table,
            "pickles": pickles,
            "job": joblib.Memory(folder / "joblib", verbose=0).cache(embed_one),
            "chain": chain,
        }
        for texts in batches(FEW):
            vectors = names["rows"](texts)
            chain.document_embedding_store.mset(list(zip(texts, vectors.tolist(), strict=True)))
            for text, vector in zip(texts, vectors, strict=True):
                cache.put(cache.key(text, model="m"), vector)
                table[text], pickles[text] = vector.tobytes(), vector
                names["one"](text), names["job"](text)
        require(all(each.flush() for each in caches), "every line is on the disk")

        single = {
            "get": GET,
            "memoize": "answer = one(request)",
            "diskcache": "answer = np.frombuffer(table.get(request), np.float32)",
            "diskcache, pickled": "answer = pickles.get(request)",
            "joblib": "answer = job(request)",
        }
        rounds = {name: random_round(code, names) for name, code in single.items()}
        times = interleave(rounds | {"SQLite alone": query_round(stack, folder / "get", 1)})
        gather = "np.frombuffer(b''.join([table.get(t) for t in request]), np.float32)"
        gather = f"answer = {gather}.reshape(len(request), -1)"
        batched = {
            "rows": "answer = rows(request)",
            "diskcache loop": gather,
            "diskcache loop in a transaction": f"with table.transact():\n    {gather}",
            "diskcache loop, pickled": "answer = np.stack([pickles.get(t) for t in request])",
            "LangChain": "answer = chain.embed_documents(request)",
        }
        rounds = {name: random_round(code, names, rows=BATCH) for name, code in batched.items()}
        rounds["SQLite alone, in one query"] = query_round(stack, folder / "rows", BATCH)
        times |= interleave(rounds, 101)
        for each in caches:
            stats, lookups = each.disk_stats(), each.stats().hits
            require(stats and stats.hits > 0.98 * lookups, "the disk answered nearly every lookup")

    def peer(name: str) -> Timing:
        return Timing(name, times[name])

    loop = fastest(times, [name for name in times if name.startswith("diskcache loop")])
    yield speed_up("disk hit, get", times["get"], peer("diskcache"), at_least=1.5)
    yield speed_up("disk hit, get", times["get"], peer("diskcache, pickled"))
    yield overhead("disk hit, get", times["get"], peer("SQLite alone"))
    yield speed_up("disk hit, memoize", times["memoize"], peer("joblib"), at_least=10)
    label = f"{BATCH} rows from disk"
    yield speed_up(label, times["rows"], loop, at_least=3)
    yield speed_up(label, times["rows"], peer("diskcache loop, pickled"))
    yield speed_up(label, times["rows"], peer("LangChain"), at_least=3)
    yield overhead(label, times["rows"], peer("SQLite alone, in one query"))


def query_round(stack: contextlib.ExitStack, path: Path, rows: int) -> Round:
    folder = Folder(str(path))
    database = stack.enter_context(contextlib.closing(Database(folder, folder.read_secret())))
    database.open()
    names = [name for (name,) in database.read("SELECT name FROM entries")]
    (scope,) = database.read("SELECT model, version, function FROM scopes")

    def run() -> float:
        requests = [random.sample(names, rows) for _ in range(64 if rows == 1 else 1)]
        started = time.perf_counter()
        for request in requests:
            found = entries.read(database, request, scope)
        seconds = time.perf_counter() - started
        require(found and found[0][0], "the query finds its rows")
        return seconds / len(requests)

    return run


def bulk_writes(folder: Path) -> Iterator[Row]:
    """Each contender opens an empty cache, embeds what it lacks in batches, and closes it."""
    work, sizes = list(batches(BULK)), []

    def ours(path: Path) -> None:
        with open_cache(path) as cache:
            rows = by_rows(cache)
            for texts in work:
                rows(texts)
            require(cache.flush(), "every write is stored")
        sizes.append(sum(file.stat().st_size for file in path.iterdir()))

    def theirs(path: Path, *, in_transaction: bool) -> None:
        with diskcache.Cache(path, size_limit=10 << 30) as table:
            for texts in work:
                with table.transact() if in_transaction else contextlib.nullcontext():
                    missing = [text for text in texts if text not in table]
                    for text, vector in zip(missing, embed(missing), strict=True):
                        table.set(text, vector.tobytes())

    def round_of(job: Callable[..., None], **options: bool) -> Round:
        def run() -> float:
            with tempfile.TemporaryDirectory(dir=folder) as path:
                started = time.perf_counter()
                job(Path(path), **options)
                return time.perf_counter() - started

        return run

    peers = {
        "diskcache": round_of(theirs, in_transaction=False),
        "diskcache in transactions": round_of(theirs, in_transaction=True),
    }
    times = interleave({"ours": round_of(ours)} | peers, 5)
    label = f"writing {BULK:,} rows"
    yield speed_up(label, times["ours"], Timing("diskcache", times["diskcache"]))
    yield speed_up(label, times["ours"], fastest(times, peers), at_least=5)
    ratio = max(sizes) / (payload := BULK * WIDTH * 4)
    cells = byte_size(max(sizes)), f"{byte_size(payload)} (the responses)", f"{ratio:.2f}x as much"
    yield Row(f"space for {BULK:,} rows", *cells, "<= 1.3x", ratio <= 1.3)


def many_entries(folder: Path) -> Iterator[Row]:
    for count in (FEW, MANY):
        with open_cache(folder / str(count)) as cache:
            for texts in batches(count):
                for text, vector in zip(texts, embed(texts), strict=True):
                    cache.put(cache.key(text, model="m"), vector)

    def open_and_hit() -> float:
        started = time.perf_counter()
        with open_cache(folder / str(MANY)) as cache:
            require(cache.get(cache.key(line(0), model="m")) is not None, "the first line hits")
            return time.perf_counter() - started

    seconds = interleave({"open": open_and_hit}, 11)["open"]
    label = f"opening {MANY:,} entries, and a first hit"
    yield Row(label, duration(seconds), "-", "-", "< 100 ms", seconds < 0.1)
    for _ in range(2):  # a virtual machine may drop pages that were only written
        for path in folder.glob("1*/*.sqlite"):
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
    with open_cache(folder / str(FEW)) as few, open_cache(folder / str(MANY)) as many:
        times = interleave(
            {
                count: random_round(GET, {"cache": cache}, among=count)
                for count, cache in ((FEW, few), (MANY, many))
            }
        )
        require(few.stats().misses == many.stats().misses == 0, "every lookup hits")
    floor = Timing(f"among {FEW:,}", times[FEW])
    yield overhead(f"disk hit among {MANY:,}", times[MANY], floor, at_most=2)


def memory_hit(folder: Path) -> Row:
    texts = next(batches(BATCH))
    with open_cache(folder / "hot", "16MiB") as with_disk, sc.Cache("16MiB") as without:
        snippets = {}
        for name, cache in (("disk", with_disk), ("no disk", without)):
            for text in texts:
                cache.put(cache.key(text, model="m"), embed_one(text))
            snippets[name] = Snippet(GET, {"cache": cache})
        times = compare(snippets, texts)
        require(with_disk.stats().misses == 0, "memory answered every lookup")
    floor = Timing("no disk", times["no disk"])
    return overhead("memory hit, with a disk", times["disk"], floor, at_most=1.02)
