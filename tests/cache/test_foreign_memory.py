"""Other code may look at or change objects while a call is using them."""

import dataclasses
import gc
import hashlib
import sysconfig
import threading

import numpy as np
import pytest

import servecore as sc


def read_every_list():
    """What a memory profiler does. A list with unset items would crash it."""
    return sum(len(list(found)) for found in gc.get_objects() if type(found) is list)


def test_half_built_outputs_are_safe_to_inspect(cache):
    class Box:
        pass

    sc.register_node(Box, lambda box: None, lambda tree: read_every_list() and Box())

    @cache.memoize_rows("texts")
    def boxes(texts):
        read_every_list()
        return [[Box(), text] for text in texts]

    boxes(["a"])
    assert [text for _, text in boxes(["a", "bb"])] == ["a", "bb"]


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="only the GIL keeps PyTorch's setter of .data apart from a reader",
)
def test_tensor_may_get_new_data_while_it_is_being_hashed(cache):
    torch = pytest.importorskip("torch")
    tensor, done = torch.zeros(10_000_000), threading.Event()
    expected = cache.key(tensor, model="m")

    def swap():
        while not done.is_set():
            tensor.data = torch.from_numpy(np.zeros(10_000_000, np.float32))

    swapper = threading.Thread(target=swap)
    swapper.start()
    try:
        assert {cache.key(tensor, model="m") for _ in range(30)} == {expected}
    finally:
        done.set()
        swapper.join()


def test_extension_class_with_hidden_state_cannot_go_by_its_attributes():
    with pytest.raises(TypeError, match="keeps state outside its attributes"):
        sc.register_node(type(hashlib.sha256()))


def test_field_named_shape_does_not_hide_an_axis_of_the_padded_length(cache):
    @dataclasses.dataclass
    class Detection:
        shape: str
        tokens: np.ndarray

    @cache.memoize_rows("ids", mask="mask")
    def detect(ids, mask):
        return [Detection("box", row) for row in ids]

    for length in (8, 16):
        ids = np.pad([[1, 2, 3]], [(0, 0), (0, length - 3)])
        assert detect(ids, ids > 0)[0].tokens.shape == (length,)
