"""PyTorch's parameters. The extension reads plain tensors itself."""

import sys
from types import ModuleType
from typing import Any

from servecore.extras import imported
from servecore.values.codec import Children, Codec


def find_torch() -> ModuleType | None:
    torch: ModuleType | None = imported("torch")
    return torch


def name_for(value: object) -> bytes | None:
    torch = find_torch()
    return b"torch.nn.Parameter" if torch and type(value) is torch.nn.Parameter else None


def _rebuild_parameter(children: Children) -> Any:
    return sys.modules["torch"].nn.Parameter(children[0], requires_grad=False)


CODECS = {
    b"torch.nn.Parameter": Codec(
        lambda parameter: (parameter.detach(),), _rebuild_parameter, is_container=True
    ),
}
