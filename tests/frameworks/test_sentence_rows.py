"""The sentence-transformers recipe, against the library's own answers."""

import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import manual
import pytest
from waiting import LONG_DEADLINE

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "examples" / "recipes"
OVERLAY = ROOT / "build" / "sentence-transformers"

COMPARE = """
import torch
from sentence_rows import encode, model

embedded = []
first_layer = model[0].auto_model.embeddings
first_layer.register_forward_hook(lambda _, __, output: embedded.append(len(output)))

def check(texts, *, new, **options):
    embedded.clear()
    answer = encode(texts, **options)
    assert sum(embedded) == new, (texts, options, embedded)
    expected = model.encode(texts, **options)
    assert type(answer) is type(expected)
    torch.testing.assert_close(answer, expected, atol=1e-5, rtol=0)

check(["a cat", "a much longer line of text", "a cat"], new=2)
check(["rain", "a much longer line of text", "a cat"], new=1, batch_size=2)
check(["a cat", "rain"], new=0)
check(["a cat", "rain"], new=2, prompt="query: ")
check(["a cat"], new=1, convert_to_tensor=True)
check(["rain", "a cat"], new=1, convert_to_tensor=True)
print("compared")
"""


def run(*command):
    # The deadline is long because a command may install packages or download the model.
    done = subprocess.run(
        command, cwd=RECIPES, capture_output=True, text=True, timeout=4 * LONG_DEADLINE
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def python():
    """An interpreter with our packages, and the tokenizers that transformers needs."""
    venv.create(OVERLAY, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": OVERLAY}))
    ours = (f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages())
    (packages / "underlay.pth").write_text("".join(ours))
    python = OVERLAY / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", "sentence-transformers>=6")
    return python


def test_the_second_batch_computes_only_its_new_sentence(python):
    first, second = run(python, "sentence_rows.py").splitlines()
    assert "(2, 384)" in first and "hits=0, misses=2" in first
    assert "(3, 384)" in second and "hits=2, misses=3" in second


def test_known_sentences_skip_the_model_and_get_its_answers(python):
    assert run(python, "-c", COMPARE).strip() == "compared"


@pytest.mark.parametrize("block", manual.needing("sentence_transformers"), ids=str)
def test_the_manuals_snippet_prints_what_it_says(python, block):
    assert run(python, manual.__file__, block.page, str(block.line))
