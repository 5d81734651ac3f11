"""The manual's snippets that need a GPU."""

import manual
import pytest


@pytest.mark.parametrize("block", manual.needing("cupy"), ids=str)
def test_the_snippet_runs_and_prints_what_it_says(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with manual.SnippetRunner() as runner:
        runner.run_alone(block)
