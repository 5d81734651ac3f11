"""`memoize_rows` over CUDA tensors."""

import numpy as np
import pytest
from waiting import DEADLINE

import servecore as sc


# Rows of 3 bytes are copied to the host. Rows of 1,025 are hashed at unaligned addresses. The
# widest rows have many leaves, and are gathered in many pieces.
@pytest.mark.parametrize("width", [3, 1025, 300_001])
def test_only_new_rows_are_computed(cache, library, random_array, assert_same, width):
    rows, seen = random_array(12, width, dtype="uint8"), []

    @cache.memoize_rows("x")
    def model(x):
        seen.append(library.download(x))
        return {"device": x + x, "host": seen[-1][:, 0]}

    for order in ([0, 1, 2, 3, 4, 5], [6, 5, 7, 4, 3, 8, 6, 2, 9, 1, 10, 11], range(11, -1, -1)):
        batch = rows[list(order)]
        tensor = library.upload(batch)
        answer = model(tensor)
        assert (type(answer["device"]), answer["device"].device) == (type(tensor), tensor.device)
        assert_same(library.download(answer["device"]), batch + batch)
        assert_same(answer["host"], batch[:, 0])
    assert_same(seen, [rows[:6], rows[6:]])


def test_a_row_hits_at_another_padded_length(cache, library, assert_same):
    @cache.memoize_rows("ids", mask="mask")
    def total(ids, mask):
        return (ids * mask).sum(1)

    for length in (4, 600):
        ids = np.zeros((2, length), np.int32)
        ids[:, :3] = [[1, 2, 3], [4, 5, 0]]
        answer = total(library.upload(ids), library.upload((ids > 0).astype(np.int32)))
        assert library.download(answer).tolist() == [6, 9]
    assert (total.cache_info().misses, total.cache_info().hits) == (2, 2)


def test_rows_are_read_and_gathered_on_a_delayed_stream(
    cache, stream_library, random_array, assert_same
):
    rows = random_array(24, 5000)
    double = cache.memoize_rows("x")(lambda x: x + x)
    source, x = stream_library.upload(rows), stream_library.upload(rows[::-1].copy())
    side = stream_library.stream()
    stream_library.wait()
    with stream_library.on(side):
        double(source[::2])
        stream_library.delay()
        x[:] = source
        assert stream_library.is_busy(side)
        assert_same(stream_library.download(double(x)), rows + rows)
    assert double.cache_info().hits == 12


@pytest.mark.parametrize("as_list", [False, True], ids=["tensor", "list"])
def test_callers_on_their_own_streams_share_a_batch(
    cache, stream_library, random_array, assert_same, threads, as_list
):
    """With `key=` no hash waits for a caller's input, and the runner makes the other's output."""
    rows = random_array(2, 50_000)
    source, x = stream_library.upload(rows), stream_library.upload(rows * 0)
    sides = [stream_library.stream() for _ in rows]
    in_pairs = sc.Batching(max_size=2, max_wait=DEADLINE)

    @cache.memoize_rows("x", "numbers", key=lambda x, numbers: numbers, batch=in_pairs)
    def double(x, numbers):
        return list(x + x) if as_list else x + x

    def ask(row):
        with stream_library.on(sides[row]):
            stream_library.delay(1 + row)
            x[row] = source[row]
            output = double(x[row : row + 1], [row])
            stream_library.delay()
            return output[0] + 0  # still queued when the output is freed

    stream_library.wait()
    answers = [caller.result() for caller in [threads.start(ask, row) for row in range(2)]]
    for side in sides:  # reuses any output that was allocated on this stream
        with stream_library.on(side):
            _ = [source[:count] * 0 for count in (1, 2) * 4]
    stream_library.wait()
    assert_same([stream_library.download(answer) for answer in answers], list(rows + rows))
