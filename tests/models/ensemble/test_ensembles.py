"""Ensembles: how they load, run and cache. Every member here multiplies by a number."""

import asyncio
import threading

import numpy as np
import pytest
from waiting import DEADLINE, eventually

import servecore as sc

CACHED = "response_cache { enable: true }"
X = {"x": np.ones(1, np.float32)}
READY, UNAVAILABLE = sc.ModelState.READY, sc.ModelState.UNAVAILABLE


def tensor(kind, name, rest="data_type: TYPE_FP32 dims: -1"):
    return f'{kind} {{ name: "{name}" {rest} }}\n'


def step(model, source, target, *, version=-1, reads="x", writes="y"):
    return f"""step {{
        model_name: "{model}" model_version: {version}
        input_map {{ key: "{reads}" value: "{source}" }}
        output_map {{ key: "{writes}" value: "{target}" }}
    }}"""


CHAIN = step("a", "x", "middle"), step("b", "middle", "y")


@pytest.fixture
def ensemble(folder):
    """Write an ensemble, in a repository where "a" doubles and "b" triples."""
    folder.add("a", scale=2, config="")
    folder.add("b", scale=3, config="")

    def ensemble(*steps, name="m", config="", **signature):
        scheduling = f"ensemble_scheduling {{ {' '.join(steps)} }}"
        folder.configure(name, f'platform: "ensemble" {scheduling} {config}', **signature)
        (folder / name / "1").mkdir(exist_ok=True)

    return ensemble


def test_steps_run_in_dependency_order_not_as_listed(folder, ensemble, probe, ask):
    ensemble(*reversed(CHAIN))
    assert ask(folder.open()).scale == 6
    assert probe.seen("infer") == ["infer a/1", "infer b/1"]


def test_one_model_may_be_several_steps(folder, ensemble, ask):
    ensemble(step("a", "x", "p"), step("a", "p", "q"), step("a", "q", "y"))
    assert ask(folder.open()).scale == 8


def test_only_the_steps_that_the_requested_outputs_need_run(folder, ensemble, probe):
    ensemble(step("a", "x", "y"), step("b", "x", "z"), config=tensor("output", "z"))
    repo = folder.open()
    assert repo.infer("m", X, outputs=["z"]) == {"z": [3]}
    assert probe.seen("infer") == ["infer b/1"]
    assert repo.infer("m", X) == {"y": [2], "z": [3]}


def test_a_step_may_name_a_version(folder, ensemble, ask):
    folder.add("a", 2, scale=5, config="version_policy { all {} }")
    ensemble(step("a", "x", "middle", version=1), step("a", "middle", "y"))
    assert ask(folder.open()).scale == 2 * 5


def test_parameters_reach_every_step(folder, ensemble, spy):
    folder.configure("b", 'backend: "spy"')
    ensemble(*CHAIN)
    folder.open(backends={"spy": spy}).infer("m", X, parameters={"k": 5})
    assert [request.parameters for request in spy.requests] == [{"k": 5}]


def test_steps_see_an_input_as_the_ensemble_reshapes_it(folder, ensemble):
    square = "data_type: TYPE_FP32 dims: [2, 2] reshape { shape: 4 }"
    ensemble(*CHAIN, signature=tensor("input", "x", square) + tensor("output", "y", square))
    answer = folder.open().infer("m", {"x": np.eye(2, dtype=np.float32)})
    assert answer["y"].tolist() == [[6, 0], [0, 6]]


def test_ainfer_runs_the_steps_off_the_event_loop(folder, ensemble, probe):
    ensemble(*CHAIN)
    ran_on = []
    probe.on("infer b/1", lambda: ran_on.append(threading.current_thread()))
    assert asyncio.run(folder.open().ainfer("m", X)) == {"y": [6]}
    assert ran_on[0] is not threading.current_thread()


def test_a_failed_step_is_named_and_ends_the_request(folder, ensemble, probe, ask):
    ensemble(*CHAIN)
    repo = folder.open()
    probe.fail("infer a/1")
    with pytest.raises(sc.InferenceError, match=r"step 'a' of 'm'.*out of luck"):
        ask(repo)
    assert (probe.seen("infer"), repo.inflight()) == (["infer a/1"], {})


@pytest.mark.parametrize("load_threads", [1, 4])
def test_loading_loads_the_members_at_any_depth(folder, ensemble, probe, ask, load_threads):
    folder.add("unused")
    ensemble(*CHAIN, name="inner")
    ensemble(step("inner", "x", "middle"), step("a", "middle", "y"))
    repo = folder.open(control="explicit", load_models="m", load_threads=load_threads)
    assert ask(repo).scale == 12
    assert sorted(probe.seen("load")) == ["load a/1", "load b/1"]


def test_an_ensemble_waits_for_members_that_are_behind_it_in_the_queue(folder, ensemble, ask):
    ensemble(*CHAIN, name="0-first")
    assert ask(folder.open(load_threads=1), "0-first").scale == 6


def test_loading_brings_back_a_member_whose_unload_is_under_way(folder, ensemble, probe, ask):
    ensemble(*CHAIN)
    repo = folder.open(control="explicit", load_models="a")
    closing, loading = probe.pause_at("close a/1"), probe.pause_at("load b/1")
    repo.unload("a")
    closing.wait_until_reached()
    load = repo.load("m")
    loading.wait_until_reached()
    probe.resume_all()
    load.result(DEADLINE)
    assert ask(repo).scale == 6


def test_loading_again_reloads_only_the_members_that_changed(folder, ensemble, probe, ask):
    ensemble(*CHAIN)
    repo = folder.open()
    folder.add("a", scale=5)
    repo.load("m").result(DEADLINE)
    assert ask(repo).scale == 15
    assert (probe.count("load a/1"), probe.count("load b/1")) == (2, 1)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ((step("a", "q", "y"), step("b", "y", "q")), r"cycle: ('[ab]' -> ){2}'[ab]'"),
        ((step("a", "y", "y"),), "cycle: 'a' -> 'a'"),
        ((step("m", "x", "y"),), "cycle: 'm' -> 'm'"),
        ((step("a", "nowhere", "y"),), "step 'a' reads tensor 'nowhere'"),
        ((step("a", "x", "middle"),), "no step makes the output 'y'"),
        ((step("a", "x", "y"), step("b", "x", "y")), "tensor 'y' has two sources"),
        ((step("a", "x", "y", reads="typo"),), "step 'a' maps the input 'typo'"),
        ((step("a", "x", "y", writes="typo"),), "step 'a' maps the output 'typo'"),
        ((step("absent", "x", "y"),), "no model named 'absent'"),
        ((step("../a", "x", "y"),), "'../a' is not a valid name"),
        ((step("a", "x", "y", version=7),), "'a' has no version 7"),
        (('step { model_name: "a" output_map { key: "y" value: "y" } }',), "model's input 'x'"),
        ((), "needs an input, an output and an ensemble_scheduling step"),
    ],
)
def test_steps_that_cannot_run_fail_the_load_by_name(folder, ensemble, steps, reason):
    ensemble(*steps)
    with pytest.raises(sc.ModelUnavailable, match=reason):
        folder.open(control="explicit").load("m").result(DEADLINE)


@pytest.mark.parametrize(
    ("declared", "reason"),
    [
        ("data_type: TYPE_INT32 dims: -1", "step 'b' expects TYPE_INT32 [-1]"),
        ("data_type: TYPE_FP32 dims: [2, 2]", "step 'b' expects TYPE_FP32 [2, 2]"),
    ],
)
def test_tensors_that_do_not_fit_fail_the_load(folder, ensemble, load_error, declared, reason):
    folder.configure("b", signature=tensor("input", "x", declared) + tensor("output", "y"))
    ensemble(*CHAIN)
    assert f"tensor 'middle' is TYPE_FP32 [-1], but {reason}" in load_error(folder.open())


def test_a_member_must_take_the_ensembles_batches(folder, ensemble, load_error):
    folder.configure("a", "max_batch_size: 2")
    ensemble(step("a", "x", "y"), config="max_batch_size: 8")
    assert "step 'a' takes batches of up to 2" in load_error(folder.open())


@pytest.mark.parametrize("options", [{}, {"control": "explicit", "load_models": "m"}])
def test_ensembles_that_use_each_other_both_fail(folder, ensemble, options):
    ensemble(step("n", "x", "y"))
    ensemble(step("m", "x", "y"), name="n")
    failures = folder.open(**options).failures()
    assert list(failures) == ["m", "n"]
    assert all("form a cycle" in reason for reason in failures.values())


def test_a_reload_that_would_close_a_cycle_leaves_both_serving(folder, ensemble, ask, load_error):
    ensemble(step("n", "x", "y"))
    ensemble(*CHAIN, name="n")
    repo = folder.open()
    ensemble(step("m", "x", "y"), name="n")
    assert "form a cycle" in load_error(repo, "n")
    assert ask(repo).scale == ask(repo, "n").scale == 6


def test_a_members_failure_is_the_ensembles_reason(folder, ensemble, probe):
    ensemble(*CHAIN)
    probe.fail("load b/1")
    known = folder.open().states("m")[1]
    assert known.state is UNAVAILABLE
    assert "'b'" in known.reason and "out of luck" in known.reason


def test_polling_loads_an_ensemble_once_its_member_arrives(folder, ensemble, ask):
    ensemble(step("late", "x", "y"))
    repo = folder.open(control="poll", poll_seconds=0.01)
    assert repo.state("m") is UNAVAILABLE
    folder.publish("late", 7)
    eventually(lambda: repo.state("m") is READY)
    assert ask(repo).scale == 7


def test_an_ensemble_is_only_as_ready_as_its_members(folder, ensemble, cache, ask):
    ensemble(*CHAIN, config=CACHED)
    repo = folder.open(cache=cache)
    ask(repo)
    repo.unload("b").result(DEADLINE)
    assert repo.state("m") is UNAVAILABLE
    with pytest.raises(sc.ModelUnavailable, match=r"lacks a member.*'b'"):
        ask(repo)
    repo.load("b").result(DEADLINE)
    assert (repo.state("m"), ask(repo).scale) == (READY, 6)


def test_a_hit_runs_no_step(folder, ensemble, cache, probe, ask):
    ensemble(*CHAIN, config=CACHED)
    repo = folder.open(cache=cache)
    assert [(answer.scale, answer.cached) for answer in (ask(repo), ask(repo))] == [
        (6, False),
        (6, True),
    ]
    assert probe.seen("infer") == ["infer a/1", "infer b/1"]


def test_members_have_their_own_answers_unless_fresh_ones_are_wanted(
    folder, ensemble, cache, probe, ask
):
    folder.configure("a", CACHED)
    ensemble(*CHAIN)
    repo = folder.open(cache=cache)
    ask(repo, "a")
    assert not ask(repo).cached
    assert probe.count("infer a/1") == 1
    assert ask(repo, fresh=True).scale == 6
    assert probe.count("infer a/1") == 2


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("control", ["explicit", "poll"])
def test_replacing_a_member_invalidates_the_ensembles_answers(
    folder, ensemble, cache, ask, control, version, depth
):
    ensemble(*CHAIN, name="inner", config=CACHED)
    ensemble(*(CHAIN if depth == 1 else [step("inner", "x", "y")]), config=CACHED)
    first = ["m"] if control == "explicit" else []
    repo = folder.open(cache=cache, control=control, load_models=first, poll_seconds=0.01)
    ask(repo)
    assert ask(repo).cached
    folder.add("b", version, scale=5)
    if control == "explicit":
        repo.load("b").result(DEADLINE)
    eventually(lambda: ask(repo, "b").scale == 5)
    answer = ask(repo)
    assert (answer.scale, answer.cached) == (10, False)


def test_members_with_no_files_of_their_own_are_told_apart_by_version(folder, ensemble, cache, ask):
    class ByNumber(sc.models.Backend):
        def __init__(self, spec):
            super().__init__(spec)
            self.number = spec.version

        def infer(self, inputs, outputs, parameters):
            return {"y": inputs["x"] * self.number}

    folder.configure("c", 'backend: "numbered"')
    (folder / "c/1").mkdir()
    ensemble(step("c", "x", "y"), config=CACHED)
    backends = {"numbered": ByNumber}
    repo = folder.open(cache=cache, backends=backends, control="poll", poll_seconds=0.01)
    assert ask(repo).scale == 1
    (folder / "c/2").mkdir()
    eventually(lambda: repo.state("c", 2) is READY)
    assert ask(repo).scale == 2


def test_reloading_an_unchanged_member_invalidates_the_ensembles_answers(
    folder, ensemble, cache, ask
):
    ensemble(*CHAIN, name="inner")
    ensemble(step("inner", "x", "y"), config=CACHED)
    repo = folder.open(cache=cache)
    ask(repo)
    repo.load("a").result(DEADLINE)
    assert [ask(repo).cached, ask(repo).cached] == [False, True]


@pytest.mark.parametrize("scale", [3, 5])
def test_a_request_keeps_its_members_through_a_swap_and_stores_nothing_stale(
    folder, ensemble, cache, probe, threads, ask, scale
):
    ensemble(*CHAIN, config=CACHED)
    repo = folder.open(cache=cache)
    pause = probe.pause_at("infer a/1")
    slow = threads.start(ask, repo)
    pause.wait_until_reached()
    folder.add("b", scale=scale)
    repo.load("b").result(DEADLINE)
    assert probe.count("close b/1") == 0
    pause.resume()
    assert slow.result().scale == 6
    answer = ask(repo)
    assert (answer.scale, answer.cached) == (2 * scale, False)
    eventually(lambda: probe.count("close b/1") == 1)


def test_no_request_fails_or_mixes_versions_while_a_member_is_swapped(
    folder, ensemble, cache, threads, ask
):
    ensemble(step("a", "x", "middle"), step("a", "middle", "y"), config=CACHED)
    repo, done = folder.open(cache=cache), threading.Event()

    def keep_asking(fresh):
        seen = [ask(repo).scale]
        while not done.wait(0.0005):
            seen.append(ask(repo, fresh=fresh).scale)
        return seen

    callers = [threads.start(keep_asking, fresh) for fresh in (False, True)]
    try:
        for scale in range(3, 9):
            folder.add("a", scale=scale)
            repo.load("a").result(DEADLINE)
            assert ask(repo).scale == scale**2
    finally:
        done.set()
    for seen in (caller.result() for caller in callers):
        assert seen == sorted(seen)
        assert set(seen) <= {scale**2 for scale in range(2, 9)}
