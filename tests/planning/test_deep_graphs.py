"""A deep model's fusions are compared on a few of its layers."""

import torch
import transformers as hf

import autoremat
from autoremat.passes.variants import sample
from autoremat.planning.candidates import Candidates


def llama(layers):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    config = hf.LlamaConfig(vocab_size=512, num_hidden_layers=layers, use_cache=False, **sizes)
    return hf.LlamaForCausalLM(config)


def test_a_sample_picks_what_the_whole_graph_would(monkeypatch, tmp_path):
    with torch.device("meta"):
        model = llama(3).to(torch.bfloat16)
    ids = torch.zeros(16, 1024, dtype=torch.long)
    lowered, lower = [], Candidates._lower
    monkeypatch.setattr(Candidates, "_lower", lambda *args: lowered.append(args[1]) or lower(*args))

    def planned(fewest_layers):
        monkeypatch.setenv("AUTOREMAT_CACHE_DIR", str(tmp_path / str(fewest_layers)))
        monkeypatch.setattr(sample, "_FEWEST_LAYERS", fewest_layers)
        monkeypatch.setattr(sample, "_LAYERS", 2)
        lowered.clear()
        batch = {"input_ids": ids, "labels": ids}
        report = autoremat.plan(model, "60%", batch, hardware="h100", outputs=["loss"])
        return report, len(lowered)

    (quick, few), (thorough, many) = planned(3), planned(4)
    assert few < many
    assert quick.saving > 0
    assert quick.overhead - quick.saving <= thorough.overhead - thorough.saving + 0.005
