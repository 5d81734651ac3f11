"""A stream that has ended is an ordinary entry of the remote tier."""


def test_another_host_replays_a_stream(fleet):
    runs = []

    def chat():
        runs.append(1)
        yield from "ab"

    first, second = fleet.host(), fleet.host()
    assert list(first.memoize(model="m", version=1)(chat)()) == ["a", "b"]
    assert first.flush()
    remote = second.memoize(model="m", version=1)(chat)
    assert (list(remote()), runs, remote.cache_info().hits) == (["a", "b"], [1], 1)
