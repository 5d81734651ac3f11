"""Serves an ONNX model that the repository holds only in encrypted form.

The agent decrypts into its private scratch folder, which is removed when the model is unloaded.
Point TMPDIR at a tmpfs to keep that copy off the disk. Exits with 1 if the answer is wrong, or if
the model loads with the wrong key.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import servecore as sc

NONCE_BYTES = 12
WEIGHTS = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
CONFIG = """
backend: "onnxruntime"
model_repository_agents {
  agents { name: "decrypt" parameters { key: "key_id" value: "production" } }
}
"""


class Decrypt(sc.Agent):
    """Gives the backend a copy of the model in which each `NAME.enc` is decrypted to `NAME`.

    An encrypted file is a nonce followed by AES-GCM ciphertext. The file's path is authenticated
    too, so a file that is moved to another model or version fails to decrypt.
    """

    def __init__(self, keys: Mapping[str, bytes]) -> None:
        self._keys = keys

    def on_load(self, model: sc.models.AgentModel) -> Path:
        cipher = AESGCM(self._keys[model.parameters["key_id"]])
        copy = model.scratch()
        shutil.copytree(model.location, copy / model.name)
        for encrypted in list(copy.rglob("*.enc")):
            label, data = encrypted.relative_to(copy).as_posix(), encrypted.read_bytes()
            try:
                plain = cipher.decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], label.encode())
            except InvalidTag:
                raise ValueError(f"cannot decrypt {label}: wrong key, or altered file") from None
            encrypted.with_suffix("").write_bytes(plain)
            encrypted.unlink()
        return copy / model.name


def write_encrypted(root: Path, label: str, plain: bytes, key: bytes) -> None:
    nonce, path = os.urandom(NONCE_BYTES), root / label
    path.parent.mkdir(parents=True)
    path.write_bytes(nonce + AESGCM(key).encrypt(nonce, plain, label.encode()))


def linear_model() -> bytes:
    """Returns an ONNX model of `y = x @ WEIGHTS`."""
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMul", ["x", "w"], ["y"])],
        "linear",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", 3])],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", 2])],
        [onnx.numpy_helper.from_array(WEIGHTS, "w")],
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    return bytes(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    )


def serve(root: Path, key: bytes) -> bool:
    """Returns whether the model loaded with this key and answered correctly."""
    agents = {"decrypt": Decrypt({"production": key})}
    with sc.Repository(root, control="explicit", agents=agents) as repo:
        if error := repo.load("linear").exception():
            print(f"  refused: {error}")
            return False
        x = np.array([[1, 10, 100]], np.float32)
        y = repo.infer("linear", {"x": x})["y"]
        print(f"  {x.tolist()} -> {y.tolist()}")
        return np.array_equal(y, x @ WEIGHTS)


def main() -> int:
    key = AESGCM.generate_key(256)
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_encrypted(root, "linear/1/model.onnx.enc", linear_model(), key)
        (root / "linear/config.pbtxt").write_text(CONFIG)
        print("With the right key:")
        served = serve(root, key)
        print("With another key:")
        refused = not serve(root, AESGCM.generate_key(256))
        files = sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
        print("The repository holds", " and ".join(files))
    return 0 if served and refused else 1


if __name__ == "__main__":
    sys.exit(main())
