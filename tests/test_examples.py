"""The examples check their own results."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOT_RUN = {"scripted.py", "ray_batch_inference.py"}  # a helper module, and one that tests/extras runs
# These download their models, so tests of their own build tiny ones.
NOT_RUN |= {"embed.py", "generate.py", "finetune_classifier.py", "finetune_lora.py"}
NOT_RUN |= {"distributed_inference.py", "distributed_training.py"}  # tests/sharding runs these
EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.py") if path.name not in NOT_RUN)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:no signature found")
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_matches_torch(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert capsys.readouterr().out
