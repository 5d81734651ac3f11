"""PyTorch tensors and modules."""

import functools
import hashlib
import sys
import weakref
from typing import Any

from servecore.cache.fingerprint.arrays import quick_hash
from servecore.cache.fingerprint.code import functions_in
from servecore.cache.fingerprint.snapshot import Snapshot
from servecore.cache.fingerprint.walk import Mode, Readers, Unreadable, Walk, combine
from servecore.extras import package_of

# Hooks are keyed by a counter of the whole process, and these dicts hold flags under the same keys.
_HOOKS = {
    "_forward_pre_hooks": ("_forward_pre_hooks_with_kwargs",),
    "_forward_hooks": ("_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
}
MODEL_CARD = ("model_card_data", "_model_card_text", "_model_card_vars")
_SKIPPED = {
    *(flags for each in _HOOKS.values() for flags in each),
    *("_backward_hooks", "_backward_pre_hooks", "_is_full_backward_hook"),
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_non_persistent_buffers_set"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_compiled_call_impl"),
    # Where transformers and sentence-transformers loaded a model from, and their model cards.
    *("name_or_path", *MODEL_CARD),
    # What sentence-transformers works out from the rest when a call first needs it.
    *("_prompt_length_mapping", "_method_signature_cache", "_chat_template_suffix_cache"),
}

# The ids of the tensors that each snapshot watches.
_watched: weakref.WeakKeyDictionary[Snapshot, set[int]] = weakref.WeakKeyDictionary()


def _note_step(optimizer: Any, *_: object) -> None:
    """Fused optimizers, and those that write through `.data`, leave version counters alone."""
    if not (references := _watched.keyrefs()):
        return
    stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
    for reference in references:
        if (snapshot := reference()) and not stepped.isdisjoint(_watched[snapshot]):
            snapshot.written = True


@functools.cache
def _watch_optimizers() -> None:
    # Before the step too, for a call that starts and ends while the step is half done.
    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_pre_hook(_note_step)
    optimizers.register_optimizer_step_post_hook(_note_step)


def _note_freed(snapshot: "weakref.ref[Snapshot]", _: object) -> None:
    if found := snapshot():
        found.expired = True


def _watch(snapshot: Snapshot, tensor: Any) -> None:
    _watch_optimizers()
    _watched.setdefault(snapshot, set()).add(id(tensor))
    if tensor.is_inference():  # it has no version counter
        snapshot.probe(_hash_tensor, tensor)
    else:
        snapshot.probe(getattr, tensor, "_version")


def _watch_storage(snapshot: Snapshot, tensor: Any) -> None:
    """`Module.to` swaps a tensor's storage. A later storage may get the address of a freed one."""
    freed = functools.partial(_note_freed, weakref.ref(snapshot))
    snapshot.kept.append(weakref.ref(tensor.untyped_storage(), freed))
    methods = sys.modules["torch"].Tensor
    for method in (methods.data_ptr, methods.numel, methods.stride):  # `.data` may become a view
        snapshot.probe(method, tensor)


def _bytes_of(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        return b"".join(bytes(_bytes_of(each)) for each in (sparse.indices(), sparse.values()))
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg().cpu()
    flat = plain.contiguous().as_strided((plain.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def _hash_tensor(tensor: Any) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, quick_hash(_bytes_of(tensor))


def _read_tensor(walk: Walk, tensor: Any) -> bytes:
    torch, parts = sys.modules["torch"], []
    if torch.nn.parameter.is_lazy(tensor):
        walk.snapshot.namespace(tensor)  # its class changes when it gets its data
        return b"lazy"
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        parts.append(walk.named(walk.attributes(tensor).items(), Mode.HELD))
    if tensor.is_meta:
        raise Unreadable("it is on the meta device, so its data is somewhere else.")
    try:
        _watch(walk.snapshot, tensor)
        if not hasattr(tensor, "__tensor_flatten__"):  # otherwise its data is in its attributes
            if tensor.layout is torch.strided:
                _watch_storage(walk.snapshot, tensor)
            parts.append(hashlib.sha256(_bytes_of(tensor)).digest())
        if tensor.is_quantized:
            parts.append(hashlib.sha256(_bytes_of(tensor.int_repr())).digest())
        described = tensor.dtype, tuple(tensor.shape), tensor.device.type, tensor.layout
    except RuntimeError as error:
        raise Unreadable(f"its data cannot be read ({error}).") from None
    return combine(str(described), *parts)


def _has_idle_training_flag(cls: type) -> bool:
    """sentence-transformers loads its wrappers in training mode, until their first call."""
    return package_of(cls) == "sentence_transformers" and not any(
        "training" in function.__code__.co_names
        for function in functions_in(getattr(cls, "forward", None))
    )


def _read_module(walk: Walk, module: Any) -> bytes:
    attributes, parts = walk.attributes(module, _SKIPPED), []
    if _has_idle_training_flag(type(module)):
        del attributes["training"]
    for name, flags in _HOOKS.items():
        walk.snapshot.items(hooks := attributes.pop(name))
        for key, hook in list(hooks.items()):
            is_set = [key in vars(module)[each] for each in flags]
            parts.append(combine(name, str(is_set), walk.read(hook, Mode.HELD, f".{name}[{key}]")))
    for name in ("_parameters", "_buffers", "_modules"):
        parts.append(walk.named(walk.snapshot.items(attributes.pop(name)), Mode.HELD))
    return combine(*parts, walk.named(attributes.items(), Mode.HELD))


def _read_compiled(walk: Walk, module: Any) -> bytes:
    return walk.named(walk.snapshot.items(vars(module)["_modules"]), Mode.HELD)


def _refuse_script(walk: Walk, module: Any) -> bytes:
    raise Unreadable("a TorchScript module keeps its code and constants out of reach.")


def _read_name(walk: Walk, value: object) -> bytes:
    return combine(str(value))


READERS: Readers = {
    "torch.Tensor": _read_tensor,
    "torch.Module": _read_module,
    "torch.OptimizedModule": _read_compiled,
    "torch.ScriptModule": _refuse_script,
    "torch.device": lambda walk, device: combine(device.type),
    "torch.Size": _read_name,
    "torch.dtype": _read_name,
    "torch.layout": _read_name,
    "torch.memory_format": _read_name,
    "torch.qscheme": _read_name,
}
