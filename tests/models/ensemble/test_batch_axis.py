"""Tensors pass between members that batch and members that do not. The shapes are Triton 2.51's."""

import itertools

import numpy as np
import pytest

import servecore as sc


def signature(max_batch_size, dims):
    tensors = (("input", "x"), ("output", "y"))
    declared = (
        f'{side} {{ name: "{n}" data_type: TYPE_FP32 dims: {dims} }}' for side, n in tensors
    )
    return f"max_batch_size: {max_batch_size} {' '.join(declared)} "


@pytest.fixture
def chain(folder, spy):
    """Serve an ensemble "m" of members that echo. "rows" batches, and the others do not."""
    for name, own in {"rows": (4, [2]), "one": (0, [2]), "matrix": (0, [-1, 2])}.items():
        folder.configure(name, 'backend: "spy"', signature=signature(*own))
        folder.write(f"{name}/1/data", "")

    def chain(own, members):
        tensors = itertools.pairwise(["x", *(f"t{n}" for n in range(1, len(members))), "y"])
        steps = " ".join(
            f'step {{ model_name: "{member}" input_map {{ key: "x" value: "{source}" }} '
            f'output_map {{ key: "y" value: "{target}" }} }}'
            for member, (source, target) in zip(members, tensors, strict=True)
        )
        config = f'platform: "ensemble" ensemble_scheduling {{ {steps} }}'
        folder.configure("m", config, signature=signature(*own))
        folder.write("m/1/data", "")
        return folder.open(backends={"spy": spy})

    return chain


@pytest.mark.parametrize(
    ("own", "sent", "seen"),
    [
        ((0, [2]), (2,), {"rows": (1, 2)}),
        ((0, [2]), (2,), {"rows": (1, 2), "one": (2,)}),
        ((4, [2]), (1, 2), {"one": (2,)}),
        ((4, [2]), (1, 2), {"one": (2,), "rows": (1, 2)}),
        ((4, [2]), (1, 2), {"matrix": (1, 2), "rows": (1, 2)}),
        ((0, [-1, 2]), (3, 2), {"rows": (3, 2)}),
        ((0, [-1, 2]), (1, 2), {"rows": (1, 2)}),
    ],
)
def test_the_axis_is_added_or_stripped_only_where_needed(chain, spy, caplog, own, sent, seen):
    x = np.arange(np.prod(sent), dtype=np.float32).reshape(sent)
    assert chain(own, list(seen)).infer("m", {"x": x})["y"].tolist() == x.tolist()
    assert [request.inputs["x"].shape for request in spy.requests] == list(seen.values())
    assert "does not match" not in caplog.text


def test_several_rows_do_not_fit_a_member_that_takes_one(chain):
    with pytest.raises(sc.InvalidRequest, match=r"step 'one'.*has shape \[2, 2\], but \[2\]"):
        chain((4, [2]), ["one"]).infer("m", {"x": np.ones((2, 2), np.float32)})


def test_shapes_that_fit_neither_way_fail_the_load(chain):
    assert "is TYPE_FP32 [3], but step 'rows'" in chain((0, [3]), ["rows"]).failures()["m"]
