"""The sentence-transformers recipe, against the library's own answers."""

import subprocess
import sys
from pathlib import Path

import manual
import pytest
from waiting import LONG_DEADLINE

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "examples" / "recipes"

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
    # The deadline is long because a command may download the model.
    done = subprocess.run(
        [sys.executable, *command],
        cwd=RECIPES,
        capture_output=True,
        text=True,
        timeout=4 * LONG_DEADLINE,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_second_batch_computes_only_its_new_sentence():
    first, second = run("sentence_rows.py").splitlines()
    assert "(2, 384)" in first and "hits=0, misses=2" in first
    assert "(3, 384)" in second and "hits=2, misses=3" in second


def test_known_sentences_skip_the_model_and_get_its_answers():
    assert run("-c", COMPARE).strip() == "compared"


@pytest.mark.parametrize("block", manual.needing("sentence_transformers"), ids=str)
def test_the_manuals_snippet_prints_what_it_says(block):
    assert run(manual.__file__, block.page, str(block.line))
