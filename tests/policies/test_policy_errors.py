"""Bad input gets an error that names it, and nothing is silently inactive."""

import copy
import dataclasses
import pickle

import policy_kit as kit
import pytest
import torch
from torch import nn

import autoremat
from autoremat import Policy
from autoremat.distributed import PipelineLayout
from autoremat.policies.layering import Layering

import models

FULL = {"recompute_granularity": "full"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recompute_granularty": "full"}, "Did you mean 'recompute_granularity'"),
        ({"recompute_granularity": "core_atn"}, "Did you mean 'core_attn'"),
        ({"recompute_method": "unifrom", "recompute_num_layers": 1}, "Did you mean 'uniform'"),
        ({"recompute_modules": ["layer_norm"]}, "Did you mean 'layernorm'"),
        ({"refined_recompute": "flash_atn:-1"}, "Did you mean 'flash_attn'"),
        ({"refined_recompute": "flash_attn"}, "has no colon"),
        ({"refined_recompute": "flash_attn:1,,mlp_row_ln:1"}, "has no colon"),
        ({"refined_recompute": "flash_attn:1.5"}, "needs an integer"),
        ({"refined_recompute": "flash_attn:-2"}, "-1 or more"),
        ({"refined_recompute": "flash_attn:1,FLASH_ATTN:2"}, "twice"),
        ({"refined_recompute": 3}, "is a string"),
        ({"recompute_method": "block"}, "needs recompute_num_layers"),
        ({"recompute_method": "block", "recompute_num_layers": 0}, "1 or more"),
        ({"recompute_method": "block", "recompute_num_layers": True}, "takes integers"),
        (FULL | {"recompute_num_layers": 2}, "without recompute_method"),
        ({"recompute_granularity": "selective", "recompute_num_layers": 2}, "every layer"),
        (FULL | {"recompute_modules": ["mlp"]}, "no effect"),
        ({"no_recompute_layers": [-1]}, "0 or more"),
        ({"recompute_granularity": "full_attn", "refined_recompute": "mlp_row_ln:1"}, "no effect"),
        (
            {"recompute_granularity": "core_attn", "refined_recompute": "flash_attn:-1"},
            "contradict",
        ),
        ({"keep": ["*.mlp"], "recompute": "*.mlp"}, "contradict"),
        ({"keep": nn.Sequential(nn.ReLU())}, "an instance of Sequential"),
        ({"recompute": [3]}, "takes globs"),
        (FULL | {"pipeline": 2}, "PipelineLayout"),
        (FULL | {"pipeline_chunk": 0}, "needs the layout"),
        (FULL | {"pipeline": PipelineLayout(layers=4, pp=2), "pipeline_chunk": 2}, "from 0 to 1"),
    ],
)
def test_a_bad_policy_is_refused_as_it_is_made(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Policy(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["*.beta", "*.gama"]}, r"keep='\*.gama' matches nothing.*mean '\*.gamma'"),
        ({"recompute": nn.Conv2d}, "Conv2d matches nothing"),
        ({"recompute": "aten.gelo"}, "Did you mean 'gelu'"),
        ({"recompute": torch.ops.aten.silu}, "no such operator"),
        ({"recompute_modules": ["moe"]}, "'moe' matches nothing"),
        ({"no_recompute_layers": [2]}, "layers are 0 to 1"),
        (FULL | {"pipeline": PipelineLayout(layers=8, pp=2)}, "has 2 layers.*pipeline_chunk"),
        ({"keep": nn.Linear, "recompute": "*.gamma"}, "keep=Linear and .*gamma' contradict"),
        ({"refined_recompute": "mlp_column_ln:1", "recompute": "*.gamma"}, "contradict"),
        (FULL | {"keep": "verses.1"}, "keep='verses.1' and .*'full' contradict"),
        ({"no_recompute_layers": [0], "recompute": "gelu"}, r"layers=\[0\] and .* contradict"),
    ],
)
def test_a_policy_that_does_not_fit_the_model_leaves_it_unpatched(options, message):
    model, inputs = kit.poem(2)
    with pytest.raises(ValueError, match=message):
        autoremat.optimize(model, None, policy=Policy(**options), example_inputs=inputs)
    assert "forward" not in vars(model)


def test_roles_and_layers_that_a_model_lacks_are_errors():
    model, inputs = models.mlp(depth=2, rows=8)
    with pytest.raises(ValueError, match="No layer of the model has an attention"):
        autoremat.plan(model, None, inputs, policy=Policy(recompute_granularity="core_attn"))
    with pytest.raises(ValueError, match="has no layers"):
        autoremat.plan(model[0], None, inputs, policy=Policy(**FULL))


def test_a_pin_that_can_drop_nothing_warns():
    model, inputs = kit.poem(2)
    with pytest.warns(UserWarning, match=r"recompute='\*.delta' has no effect"):
        autoremat.plan(model, None, inputs, policy=Policy(recompute="*.delta"))


def test_a_policy_is_an_immutable_value_whatever_its_spelling():
    policy = Policy(refined_recompute=" MLP_Row_LN : 4 , Flash_Attn:-1, ", keep=[torch.mm, nn.ReLU])
    same = Policy(
        recompute_granularity="FULL",
        refined_recompute={"flash_attn": -1, "mlp_row_ln": 4, "mlp_column_ln": 0},
        keep=(torch.ops.aten.mm.default, nn.ReLU),
    )
    copies = (
        copy.deepcopy(policy),
        pickle.loads(pickle.dumps(policy)),
        dataclasses.replace(policy),
    )
    assert {policy, same, *copies} == {policy}
    assert eval(repr(policy), {"Policy": Policy, "ReLU": nn.ReLU}) == policy
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.keep = ()


@pytest.mark.parametrize(
    ("pp", "vpp", "kept"),
    [
        (1, 1, [0, 1]),
        (2, 1, range(16)),
        (2, 2, range(16)),
        (2, 4, range(8, 16)),
        (2, 8, range(12, 16)),
    ],
)
def test_the_per_layer_rule_counts_chunks_in_a_pipeline(pp, vpp, kept):
    layout = PipelineLayout(layers=16, pp=pp, vpp=vpp)
    assert Layering(Policy(**FULL, pipeline=layout), 16).refined(2) == list(kept)
    size = 16 // (pp * vpp)
    stages = (Policy(**FULL, pipeline=layout, pipeline_chunk=c) for c in range(pp * vpp))
    found = [c * size + n for c, p in enumerate(stages) for n in Layering(p, size).refined(2)]
    assert found == list(kept)


def test_methods_count_inside_each_chunk_and_skipped_layers_across_all():
    options = {"recompute_method": "uniform", "recompute_num_layers": 2}
    assert Layering(Policy(**options), 5).regions() == [[0, 1], [2, 3], [4]]
    # The layout numbers an embedding and a head besides the six blocks.
    options["pipeline"] = PipelineLayout(layers=8, pp=2, method="layer")
    assert Layering(Policy(**options), 6).regions() == [[0, 1], [2], [3, 4], [5]]
    last = Policy(**options, pipeline_chunk=1, no_recompute_layers=[0, 3])
    assert Layering(last, 3).regions() == [[1], [2]]
