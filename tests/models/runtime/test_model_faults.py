"""A Python model that raises, or whose outputs do not match its config."""

import numpy as np
import pytest

import servecore as sc

CACHED = "response_cache { enable: true } "
FULL_BATCHES = "dynamic_batching { max_queue_delay_microseconds: 1000000000 } "
ROWS = 'parameters { key: "servecore.cache_rows" value { string_value: "true" } } '
X = np.float32([[1, 2]])
SIGNATURE = """
max_batch_size: 2
input { name: "x" data_type: TYPE_FP32 dims: 2 }
output { name: "y" data_type: TYPE_FP32 dims: 2 }
"""
ENSEMBLE = """
platform: "ensemble"
ensemble_scheduling { step {
    model_name: "m" input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }
} }
"""
MODEL = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        xs = [request.inputs()[0].as_numpy() for request in requests]
        made = [{outputs} for x in xs]
        return [pb.InferenceResponse([pb.Tensor(*pair) for pair in m.items()]) for m in made]
"""


@pytest.fixture
def serve(folder, cache):
    """Serve a model "m" that returns the expression `outputs`, and an ensemble "e" of it."""

    def serve(outputs, config="", signature=SIGNATURE):
        folder.configure("m", config, signature=signature)
        folder.write("m/1/model.py", MODEL.format(outputs=outputs))
        folder.configure("e", ENSEMBLE, signature=SIGNATURE)
        folder.write("e/1/data", "")
        return folder.open(cache=cache)

    return serve


def described(outputs):
    return {name: (array.dtype.name, array.tolist()) for name, array in outputs.items()}


def tracebacks(caplog):
    return caplog.text.count("Traceback (most recent call last)")


@pytest.mark.parametrize("name", ["m", "e"])
@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ("{'y': x.astype('int64')}", {"y": ("int64", [[1, 2]])}),
        ("{'y': x[:, :1]}", {"y": ("float32", [[1]])}),
        ("{'y': x.ravel()}", {"y": ("float32", [1, 2])}),
        ("{'y': np.tile(x, (3, 1))}", {"y": ("float32", [[1, 2]] * 3)}),
        ("{'undeclared': x}", {}),
    ],
)
def test_outputs_are_passed_on_with_one_warning(serve, caplog, name, outputs, expected):
    repo = serve(outputs, CACHED)
    answers = [repo.infer(name, {"x": X}, fresh=fresh) for fresh in (False, True, False)]
    assert [described(answer) for answer in answers] == [expected] * 3
    assert answers[2].cached == (name == "m")
    assert caplog.text.count(f"model {name!r} does not match its config") == 1


def test_an_output_of_another_type_is_still_reshaped(serve):
    reshaped = SIGNATURE.replace("dims: 2 }\n", "dims: 2 reshape { shape: [2, 1] } }\n")
    repo = serve("{'y': x.astype('int64')}", signature=reshaped)
    assert described(repo.infer("m", {"x": X})) == {"y": ("int64", [[1, 2]])}


@pytest.mark.parametrize("axis", [0, 1])
def test_a_response_with_the_whole_batchs_rows_is_given_to_nobody(serve, threads, axis):
    repo = serve(f"{{'y': np.concatenate(xs, {axis})}}", FULL_BATCHES)
    answers = threads.map(lambda k: repo.infer("m", {"x": k * X})["y"].tolist(), (1, 10))
    assert answers == [[[1, 2]], [[10, 20]]]


def test_a_response_of_the_declared_size_does_not_run_again(serve, threads):
    repo = serve("{'y': len(xs) * x[:, None].astype('int64')}", FULL_BATCHES)
    answers = threads.map(lambda k: repo.infer("m", {"x": k * X})["y"].tolist(), (1, 10))
    assert answers == [[[[2, 4]]], [[[20, 40]]]]


def test_outputs_that_do_not_fit_are_never_cached_as_rows(serve, cache):
    repo = serve("{'y': x.sum(axis=0)}", ROWS)  # two numbers, which could pass for two rows
    with pytest.raises(sc.InferenceError, match=r"output 'y' has shape \[2\]"):
        repo.infer("m", {"x": np.float32([[1, 2], [3, 4]])})
    assert cache.stats().entries == 0


def test_a_failed_batch_logs_its_traceback_once(batched, caplog):
    batched.open(FULL_BATCHES)
    calls = batched.queue(1), batched.queue(13), batched.queue(2)
    assert (batched.infer(3), calls[0].result(), calls[2].result()) == ([6], [2], [4])
    with pytest.raises(sc.InferenceError):
        calls[1].result()
    assert (len(batched.batches()), tracebacks(caplog)) == (5, 1)
    assert "raise KeyError(13)" in caplog.text


def test_followers_log_no_traceback_of_their_own(batched, probe, threads, caplog):
    batched.open(CACHED)
    pause = probe.pause_at("infer m")
    calls = [threads.start(batched.infer, 13) for _ in range(3)]
    pause.wait_until_reached()
    pause.resume()
    for call in calls:
        with pytest.raises(sc.InferenceError):
            call.result()
    assert tracebacks(caplog) == len(batched.batches())


def test_a_failed_load_logs_its_traceback(folder, caplog):
    folder.write("m/1/model.py", "def read_weights():\n    raise KeyError\nread_weights()")
    assert list(folder.open().failures()) == ["m"]
    assert 'model.py", line 2, in read_weights' in caplog.text
