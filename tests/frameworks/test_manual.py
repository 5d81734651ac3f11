"""The manual's snippets that need Ray or LitServe."""

import manual
import pytest


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray Serve's, as it is imported
@pytest.mark.parametrize("block", manual.needing("litserve", "ray"), ids=str)
def test_the_snippet_runs_and_prints_what_it_says(block, local_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with manual.SnippetRunner() as runner:
        runner.run_alone(block)
