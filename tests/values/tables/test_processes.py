"""Tables and model values between processes, and over RPC."""

import subprocess
import sys

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from servecore import _core, rpc

FRAME = pd.DataFrame({"n": range(5000), "text": ["a", None] * 2500}).astype({"text": "category"})
TABLES = [FRAME, pl.from_pandas(FRAME), pa.table(FRAME)]
MATRIX = scipy.sparse.random_array((9, 9), density=0.5, format="csr", rng=0)


def test_tables_cross_an_rpc():
    with rpc.Server() as server, rpc.Client(server.address) as client:
        server.register("echo", lambda value: value)
        *tables, matrix = client.call("echo", [*TABLES, MATRIX])
    for received, sent in zip(tables, TABLES, strict=True):
        assert received.equals(sent)
    assert (matrix.toarray() == MATRIX.toarray()).all()


@pytest.mark.slow
def test_reader_that_lacks_a_library_says_so_and_imports_nothing(run_python, tmp_path):
    for number, value in enumerate([FRAME["n"], *TABLES[1:], MATRIX]):
        (tmp_path / f"{number}.bin").write_bytes(_core.encode(value))
    script = """
        import pathlib, re, sys
        from servecore import _core
        for path in sorted(pathlib.Path().glob("*.bin")):
            try:
                _core.decode(path.read_bytes())
            except Exception as error:
                print(re.search(r"import (\\S+) before", f"{error} {error.__cause__}")[1])
        assert not {"pandas", "polars", "pyarrow", "scipy"} & sys.modules.keys()
    """
    assert run_python(script).split() == ["pandas", "polars", "pyarrow", "scipy.sparse"]


@pytest.mark.slow
def test_register_node_overrides_a_built_in_codec(run_python):
    script = """
        import pandas as pd, servecore as sc
        cache = sc.Cache("1MiB")
        def same():
            return len({cache.key(pd.Series([1], index=[n]), model="m") for n in "ab"}) == 1
        before = same()
        sc.register_node(pd.Series, pd.Series.tolist, pd.Series)
        print(before, same())
    """
    assert run_python(script) == "False True"


@pytest.mark.slow
def test_encodings_do_not_depend_on_the_process(monkeypatch, tmp_path):
    script = """if True:
        import hashlib, sys
        import pandas as pd, polars as pl, pyarrow as pa, transformers as hf
        from servecore import _core
        frame = pd.DataFrame({"a": ["x", "y"]}, pd.bdate_range("2024", periods=2, freq="C"))
        config = hf.GenerationConfig.from_model_config(hf.GPT2Config())
        config.save_pretrained(sys.argv[1])
        tokenizer = hf.BertTokenizer(vocab={"[UNK]": 0, "[CLS]": 1, "[SEP]": 2})
        loaded = hf.GenerationConfig.from_pretrained(sys.argv[1])
        tables = frame, pl.from_pandas(frame), pa.table(frame)
        for value in *tables, config, loaded, tokenizer("a", "b"):
            print(hashlib.sha256(_core.encode(value)).hexdigest())
    """
    digests = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        digests.append(subprocess.check_output([sys.executable, "-c", script, tmp_path]).split())
    assert len(digests[0]) == 6
    assert digests[0] == digests[1]
