"""`servecore keygen`. tests/rpc/test_security.py connects with the keys that it writes."""

import stat

from servecore import rpc
from servecore.cli import main


def test_keygen_writes_a_private_key_and_prints_the_public_one(tmp_path, capsys):
    assert main(["keygen", str(tmp_path / "node")]) == 0
    public = rpc.Keys.load(tmp_path / "node.key").public
    assert capsys.readouterr().out == (tmp_path / "node.pub").read_text() == f"{public}\n"
    assert stat.S_IMODE((tmp_path / "node.key").stat().st_mode) == 0o600


def test_keygen_never_overwrites_a_key(tmp_path, capsys):
    assert main(["keygen", str(tmp_path / "node")]) == 0
    before = (tmp_path / "node.key").read_bytes()
    assert main(["keygen", str(tmp_path / "node")]) == 1
    assert "node.key exists already" in capsys.readouterr().err
    assert (tmp_path / "node.key").read_bytes() == before
