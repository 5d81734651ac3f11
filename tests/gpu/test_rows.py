"""`memoize_rows` over CUDA tensors."""

import numpy as np
import pytest


# Rows that go to the host, that are hashed at odd addresses, and that have many leaves and pieces.
@pytest.mark.parametrize("width", [3, 1025, 300_001])
def test_only_new_rows_are_computed(cache, library, noise, assert_same, width):
    rows, seen = noise(12, width, dtype="uint8"), []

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


def test_rows_are_read_and_gathered_on_a_delayed_stream(cache, streamed, noise, assert_same):
    rows = noise(24, 5000)
    double = cache.memoize_rows("x")(lambda x: x + x)
    source, x = streamed.upload(rows), streamed.upload(rows[::-1].copy())
    side = streamed.stream()
    streamed.wait()
    with streamed.on(side):
        double(source[::2])
        streamed.delay()
        x[:] = source
        assert streamed.is_busy(side)
        assert_same(streamed.download(double(x)), rows + rows)
    assert double.cache_info().hits == 12
