"""Python models that pass their input to other models, and add up the answers."""

import numpy as np
import pytest

CALLER = """
import asyncio, json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import triton_python_backend_utils as pb
from model_probe import probe


def in_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call.exec).result()


class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]

    {define} execute(self, requests):
        probe(f"infer {{self.name}}")
        responses = []
        for request in requests:
            assert isinstance(request, pb.InferenceRequest)
            names = json.loads(request.parameters()).get(self.name, {callees!r}).split()
            options = {{"parameters": json.loads(request.parameters())}} | dict({options})
            calls = [
                pb.InferenceRequest(model_name=name.encode(), inputs=request.inputs(), **options)
                for name in names
            ]
            responses.append(self.respond(request, {answers}))
        probe(f"called by {{self.name}}")
        return responses

    def respond(self, request, answers):
        errors = [answer.error() for answer in answers if answer.has_error()]
        if errors and not {forgives}:
            message = f"{{errors[0].code().name}}: {{errors[0].message()}}"
            return pb.InferenceResponse(error=pb.TritonError(message))
        y = np.zeros_like(request.inputs()[0].as_numpy())
        for answer in answers:
            y += 0 if answer.has_error() else pb.get_output_tensor_by_name(answer, "y").as_numpy()
        return pb.InferenceResponse([pb.Tensor("y", y)])
"""
ANSWERS = {
    "exec": "[call.exec() for call in calls]",
    "async_exec": "await asyncio.gather(*[call.async_exec() for call in calls])",
    "thread": "[in_thread(call) for call in calls]",
}


@pytest.fixture
def add_caller(folder):
    """A request's parameter with the caller's name replaces its `callees`."""

    def add_caller(name, callees, config="", *, how="exec", options="", forgives=False, version=1):
        define = "async def" if how == "async_exec" else "def"
        source = CALLER.format(
            define=define, callees=callees, options=options, answers=ANSWERS[how], forgives=forgives
        )
        folder.configure(name, config)
        folder.write(f"{name}/{version}/model.py", source)

    return add_caller


@pytest.fixture
def add_ensemble(folder):
    def add_ensemble(name, members, config=""):
        steps, tensors = "", ["x", *members.split()[:-1], "y"]
        for index, member in enumerate(members.split()):
            steps += f"""step {{ model_name: "{member}" model_version: -1
                input_map {{ key: "x" value: "{tensors[index]}" }}
                output_map {{ key: "y" value: "{tensors[index + 1]}" }} }}"""
        folder.configure(name, f'{config} platform: "ensemble" ensemble_scheduling {{ {steps} }}')
        (folder / name / "1").mkdir()

    return add_ensemble


@pytest.fixture(scope="session")
def answer():
    """Send 1, and return the answer and whether it was cached."""

    def answer(repo, name="caller", x=(1,), **options):
        outputs = repo.infer(name, {"x": np.float32(x)}, **options)
        return outputs["y"].sum().item(), outputs.cached

    return answer
