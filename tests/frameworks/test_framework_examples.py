"""The examples, each with and without autoremat."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import models

EXAMPLES = Path(__file__).parents[2] / "examples"


def losses(capsys, monkeypatch, name, *arguments):
    """Of a run with autoremat, whose report is checked for, and of one without."""
    found = []
    for extra in ([], ["--plain"]):
        monkeypatch.setattr(sys, "argv", [name, *arguments, *extra])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        output = capsys.readouterr().out
        assert ("autoremat plan for" in output) == (not extra)
        found.append([float(n) for n in re.findall(r"(?:'loss': '?|last loss )([\d.]+)", output)])
    assert found[0]
    return found


def save_a_small_model(folder):
    import tokenizers
    import transformers

    words = {word: n for n, word in enumerate(["<unk>", "<pad>", "<end>", *"0123456789", "one"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        pad_token="<pad>",
        eos_token="<end>",
        chat_template="{{ messages[0].content }}",
    ).save_pretrained(folder)
    # Older torch has no fused attention for grouped queries in fp32.
    models.llama(layers=2, num_key_value_heads=4)[0].save_pretrained(folder)


@pytest.mark.cuda
def test_finetune_lm_uses_the_gpu_unasked(capsys, monkeypatch, tmp_path):
    save_a_small_model(tmp_path)
    (tmp_path / "text").write_text("1 2 3 one " * 100)
    arguments = str(tmp_path / "text"), "--model", str(tmp_path), "--steps", "2", "--batch", "256"
    monkeypatch.setattr(sys, "argv", ["finetune_lm.py", *arguments])
    runpy.run_path(str(EXAMPLES / "finetune_lm.py"), run_name="__main__")
    output = capsys.readouterr().out
    peak, budget = map(float, re.search(r"peak (\S+) MiB, budget (\S+) MiB", output).groups())
    assert " on cuda" in output and 0 < peak <= budget


def test_trainer_with_lora(capsys, monkeypatch, tmp_path):
    pytest.importorskip("peft")
    save_a_small_model(tmp_path)
    arguments = "--model", str(tmp_path), "--steps", "2", "--budget", "70%"
    ours, plain = losses(capsys, monkeypatch, "trainer_lora.py", *arguments)
    assert ours == pytest.approx(plain, rel=1e-3)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_on_a_resnet(capsys, monkeypatch):
    pytest.importorskip("lightning")
    arguments = "--size", "32", "--width", "4", "--steps", "2", "--budget", "80%"
    ours, plain = losses(capsys, monkeypatch, "lightning_vision.py", *arguments)
    assert ours == plain


def test_long_context(capsys, monkeypatch):
    pytest.importorskip("peft")
    arguments = "--tokens", "512", "--budget", "25%"
    monkeypatch.setattr(sys, "argv", ["long_context.py", *arguments])
    runpy.run_path(str(EXAMPLES / "long_context.py"), run_name="__main__")
    output = capsys.readouterr().out
    first, second = map(float, re.findall(r"step \d: loss (\S+)", output))
    assert second < first and "rows at a time" in output
