import re
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "examples"
EXAMPLES = sorted({*FOLDER.glob("*.py")} - {FOLDER / "sample_data.py"})  # test_docs runs that


def tiny_language_model(folder):
    import transformers

    config = transformers.GPT2Config(vocab_size=384, n_positions=128, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return ["--model", folder]


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_an_example_runs(script, tmp_path):
    options = tiny_language_model(tmp_path) if script.stem == "language_model" else []
    done = subprocess.run(
        [sys.executable, script, *options], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout
    if script.stem == "robot_policy":  # predicting the mean would give about 1
        assert float(done.stdout.split()[-1]) < 0.1
    if script.stem == "predict":
        assert "1,001 predictions from 2 files, each exactly once" in done.stdout
    if script.stem == "digits":
        accuracies = re.findall(r"accuracy: ([\d.]+)%", done.stdout)
        assert accuracies
        assert min(map(float, accuracies)) > 90
