"""PyTorch tensors on the CPU."""

import re
import warnings

import pytest

torch = pytest.importorskip("torch")

DTYPES = [
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
]

VIEWS = {
    "zero-dimensional": lambda x: x[1, 2],
    "empty": lambda x: x[:, :0],
    "offset": lambda x: x[2:],
    "strided": lambda x: x[::2, 1::3],
    "transposed": lambda x: x.T,
    "expanded": lambda x: x[0].expand(3, -1),
    "channels last": lambda x: x.reshape(1, 2, -1, 3).to(memory_format=torch.channels_last),
}


class Tagged(torch.Tensor):
    pass


REFUSED = {
    "subclass": lambda: torch.ones(2).as_subclass(Tagged),
    "sparse": lambda: torch.eye(2).to_sparse(),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    "meta": lambda: torch.empty(2, device="meta"),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
}


def sample(dtype=torch.float32, rows=4):
    return torch.randint(100, (rows, 6), generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensor_keeps_its_dtype_and_bytes(round_trip, assert_same, dtype):
    tensor = sample(getattr(torch, dtype))
    assert_same(round_trip([tensor, tensor.T]), [tensor, tensor.T])


@pytest.mark.parametrize("rows", [4, 20_000])
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_is_its_contiguous_copy(round_trip, assert_same, share_an_entry, view, rows):
    tensor = VIEWS[view](sample(rows=rows))
    found = round_trip(tensor)
    assert_same(found, tensor)
    assert found.is_contiguous()
    assert share_an_entry(tensor, tensor.clone(memory_format=torch.contiguous_format))


def test_lazily_conjugated_view_is_taken_by_value(round_trip, share_an_entry):
    tensor = torch.tensor([1 + 2j, 3 - 4j])
    assert tensor.conj().is_conj()
    assert round_trip(tensor.conj()).tolist() == [1 - 2j, 3 + 4j]
    assert share_an_entry(tensor.conj(), torch.tensor([1 - 2j, 3 + 4j]))
    assert not share_an_entry(tensor.conj(), tensor)


def test_lazily_negated_view_is_taken_by_value(round_trip, share_an_entry):
    tensor = torch.tensor([1 + 2j, 3 - 4j])
    negated = tensor.conj().imag
    assert negated.is_neg()
    assert round_trip(negated).tolist() == [-2, 4]
    assert share_an_entry(negated, torch.tensor([-2.0, 4.0]))
    assert not share_an_entry(negated, tensor.imag)


def test_tensor_in_a_graph_is_stored_detached(round_trip):
    output = torch.ones(3, requires_grad=True) * 2
    found = round_trip(output)
    assert found.tolist() == [2, 2, 2]
    assert not found.requires_grad
    assert output.grad_fn is not None


def test_parameter_is_stored_detached(round_trip):
    found = round_trip(torch.nn.Parameter(torch.ones(2)))
    assert found.tolist() == [1, 1]
    assert not found.requires_grad


def test_tensor_made_in_inference_mode_comes_back(round_trip):
    with torch.inference_mode():
        output = torch.ones(2) + 1
    assert round_trip(output).tolist() == [2, 2]


def test_default_device_does_not_move_a_hit(round_trip, assert_same):
    tensor = sample()
    with torch.device("meta"):
        found = round_trip(tensor)
    assert_same(found, tensor)


@pytest.mark.parametrize("copy", [True, False])
def test_tensors_are_always_copied(cache, put_all, copy):
    tensor = torch.ones(1000)
    [key] = put_all(cache, [0], tensor)
    tensor.zero_()
    cache.get(key, copy=copy).zero_()
    assert cache.get(key).sum() == 1000


def test_numpy_array_and_tensor_of_the_same_bytes_miss(share_an_entry):
    assert not share_an_entry(sample(), sample().numpy())


def test_same_bytes_in_any_other_dtype_miss(cache):
    zeros = [torch.zeros(4, dtype=getattr(torch, dtype)) for dtype in DTYPES]
    assert len({cache.key(tensor, model="m") for tensor in zeros}) == len(DTYPES)


@pytest.mark.parametrize("kind", REFUSED)
def test_tensor_without_plain_dense_data_is_refused(cache, kind):
    with warnings.catch_warnings(action="ignore"):  # PyTorch discourages some of these.
        tensor = REFUSED[kind]()
    with pytest.raises(TypeError, match=re.escape('request["x"]')):
        cache.key({"x": tensor}, model="m")


@pytest.mark.slow  # imports PyTorch in a new interpreter
def test_torch_may_be_imported_after_the_cache_is_in_use(run_python):
    printed = run_python("""
        import contextlib
        import servecore as sc

        cache = sc.Cache("1MiB")
        key = cache.key(0, model="m")
        with contextlib.suppress(TypeError):
            cache.put(key, object())
        import torch

        cache.put(key, torch.arange(3))
        print(cache.get(key))
    """)
    assert printed == "tensor([0, 1, 2])"


@pytest.mark.slow
def test_pytorch_without_the_c_exchange_api_goes_through_capsules(run_python):
    program = """
import torch, servecore
torch.Tensor.__dlpack_c_exchange_api__ = None
cache = servecore.Cache("1MiB")
tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T.requires_grad_()
cache.put(cache.key(tensor, model="m"), tensor)
found = cache.get(cache.key(tensor.contiguous(), model="m"))
print(found.dtype, found.tolist())
"""
    printed = run_python(program)
    assert printed == "torch.bfloat16 [[0.0, 3.0], [1.0, 4.0], [2.0, 5.0]]"
