"""The example in docs/remote.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "remote.md"


def test_a_second_host_gets_the_first_ones_answer(start_fleet, run_python, monkeypatch):
    monkeypatch.setenv("REDIS_URL", start_fleet().server.url)
    monkeypatch.setenv("SERVECORE_CACHE_SECRET", "sixteen byte key")
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    patient = example.replace('["REDIS_URL"]', '["REDIS_URL"], timeout=30, sync_seconds=3600')
    script = patient + "print(cache.get_or_compute(cache.key(1, model='m'), os.getpid))"
    assert run_python(script) == run_python(script)
