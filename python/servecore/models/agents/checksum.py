"""The built-in `checksum` agent."""

from servecore.artifacts import file_digest
from servecore.models.agents.base import Agent, AgentModel
from servecore.models.files import confined


class Checksum(Agent):
    """Each parameter maps "MD5:path" or "SHA256:path" to the hex digest that the file must have."""

    def on_load(self, model: AgentModel) -> None:
        if not model.parameters:
            raise ValueError('it has no parameters; give it some such as "SHA256:1/model.onnx"')
        for key, expected in model.parameters.items():
            algorithm, _, relative = key.partition(":")
            if algorithm.upper() not in ("MD5", "SHA256") or not relative:
                raise ValueError(f'the parameter {key!r} is not "MD5:path" or "SHA256:path"')
            path = confined(model.location, relative)
            if not path.is_file():
                raise FileNotFoundError(f"{relative} is not a file in the model's folder")
            actual = file_digest(path, algorithm.lower())
            if actual != expected.strip().lower():
                raise ValueError(f"the {algorithm} of {relative} is {actual}, not {expected}")
