"""Runs the fuzzer on an extension built with sanitizers. `make fuzz` builds and runs it."""

import argparse
import collections
import importlib.util
import sys
import warnings
from pathlib import Path


class ExtensionFinder:
    """Makes servecore import the sanitized extension instead of the installed one."""

    def __init__(self, folder):
        (self._path,) = folder.glob("_core.*.so")

    def find_spec(self, name, path, target=None):
        if name != "servecore._core":
            return None
        return importlib.util.spec_from_file_location(name, self._path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that has the sanitized extension")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=15_000, help="inputs for each decoder")
    args = parser.parse_args()
    sys.meta_path.insert(0, ExtensionFinder(args.build))
    from decoders import Fuzzer  # imports the extension

    warnings.simplefilter("ignore")
    path = args.build / "last-input"
    print(f"seed {args.seed}; after a failure, {path} has the input", flush=True)
    with path.open("wb", buffering=0) as last_input:
        fuzzer = Fuzzer(args.seed, last_input)
        modules, outcomes = set(sys.modules), collections.Counter()
        for _ in range(args.count):
            outcomes.update([fuzzer.value(), fuzzer.row()])
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items())))
    assert set(sys.modules) == modules, set(sys.modules) - modules
    assert len(outcomes) >= 4, "the inputs reach too little of the decoders"


if __name__ == "__main__":
    main()
