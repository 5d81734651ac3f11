"""Downloads MiniLM's weights (90 MB) and vocabulary into examples/models, for `servecore serve`."""

import argparse
import shutil
import sys
from pathlib import Path

import minilm

FILES = {"tokenizer.json": "tokenizer/1/tokenizer.json", "onnx/model.onnx": "minilm/1/model.onnx"}


def fetch(repository: Path) -> None:
    for source, destination in FILES.items():
        target = repository / destination
        target.parent.mkdir(parents=True, exist_ok=True)
        # Copied and then renamed, so that an interrupted run leaves no partial model file.
        Path(shutil.copyfile(minilm.download(source), f"{target}.part")).replace(target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).parent / "models"
    parser.add_argument(
        "repository",
        nargs="?",
        type=Path,
        default=default,
        help="a copy of examples/models to download into",
    )
    repository = parser.parse_args().repository
    if not (repository / "embed" / "config.pbtxt").is_file():
        parser.error(f"{repository} is not a copy of {default}")
    try:
        fetch(repository)
    except (minilm.DownloadError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"servecore serve --model-repository={repository} --cache-config=local,size=256MiB")
    return 0


if __name__ == "__main__":
    sys.exit(main())
