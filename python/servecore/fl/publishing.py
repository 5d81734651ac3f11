"""Publishes the weights of each round as a model version."""

from collections.abc import Mapping
from functools import partial

from servecore import artifacts
from servecore.artifacts.versions import StrPath
from servecore.fl.trees import Arrays


class Publish:
    """Where each round's weights go. The options are `servecore.publish`'s.

    `config` is the text of a config.pbtxt or a Path to one, and is checked when the model loads.
    """

    def __init__(
        self,
        repository: StrPath,
        name: str,
        *,
        files: Mapping[str, StrPath | bytes] | None = None,
        config: StrPath | None = None,
        keep: int | None = None,
    ) -> None:
        self._publisher = artifacts.Publisher(
            repository, name, files=files, config=config, keep=keep
        )


def check(target: object, arrays: Arrays) -> None:
    if not isinstance(target, Publish):
        raise TypeError(f"publish must be an fl.Publish(repository, name), not {target!r:.200}")
    artifacts.to_arrays(arrays)


def publish(target: Publish, arrays: Arrays) -> int:
    return target._publisher.publish(partial(artifacts.save_arrays, arrays))
