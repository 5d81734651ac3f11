"""The remote tier logs what it cannot send, keep or read, once for each model."""


def test_response_too_large_for_the_write_queue_is_logged(fleet, caplog):
    cache = fleet.host(queue_size=50_000)
    for request in range(2):
        assert cache.put(cache.key(request, model="m"), bytes(60_000))
    (message,) = caplog.messages
    assert "model 'm' is too large" in message and "queue_size" in message


def test_response_too_large_for_this_host_is_logged(fleet, caplog):
    fleet.put(fleet.host(), "x", bytes(500_000))
    small = fleet.host(size="256KiB")
    assert fleet.get(small, "x") == fleet.get(small, "x") == bytes(500_000)
    (message,) = caplog.messages
    assert "model 'm' is too large" in message


def test_damaged_value_is_logged(fleet, caplog):
    fleet.put(fleet.host(), "x", "answer")
    fleet.server.client.set(*fleet.names(), b"damaged", keepttl=True)
    other = fleet.host()
    assert fleet.get(other, "x") is fleet.get(other, "x") is None
    (message,) = caplog.messages
    assert "model 'm' cannot be read back" in message and "damaged" in message
