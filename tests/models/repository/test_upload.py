"""Model files that are passed to `load` instead of being read from the repository."""

import pytest
from waiting import DEADLINE, eventually

import servecore as sc


def test_uploaded_files_replace_the_folder_and_go_with_the_model(serve_spied, spy):
    repo = serve_spied()
    repo.load("m", config={"backend": "spy"}, files={"3/weights": b"abc"}).result(DEADLINE)
    location = spy.specs[-1].location
    assert (location / "3/weights").read_bytes() == b"abc"
    assert list(repo.live_states(strict=True)["m"]) == [3]
    repo.unload("m").result(DEADLINE)
    eventually(lambda: not location.exists())


def test_an_upload_needs_a_config_and_stays_in_its_folder(open_spied, tmp_path):
    repo = open_spied()
    with pytest.raises(sc.InvalidRequest, match="must bring a config"):
        repo.load("m", files={"1/weights": b""})
    for path in ("../escaped", "1/../../escaped", str(tmp_path / "escaped")):
        with pytest.raises(sc.InvalidRequest, match="outside the model's folder"):
            repo.load("m", config={}, files={path: b""})
    assert not (tmp_path / "escaped").exists()


def test_a_forked_child_leaves_its_parents_upload(run_python):
    printed = run_python("""
        import os
        import sys
        import servecore as sc

        class Noting(sc.models.Backend):
            def __init__(self, spec):
                super().__init__(spec)
                Noting.location = spec.location

            def infer(self, inputs, outputs, parameters): ...

        with sc.Repository(".", control="explicit", backends={"noting": Noting}) as repo:
            repo.load("m", config={"backend": "noting"}, files={"1/weights": b""}).result()
            if os.fork() == 0:
                sys.exit()
            os.wait()
            print(Noting.location.exists())
    """)
    assert printed == "True"
