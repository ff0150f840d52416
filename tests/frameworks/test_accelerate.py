"""accelerate's mixed precision, which wraps `forward` and copies the outputs to fp32."""

import copy
import pickle

import pytest
import torch

import autoremat

import models
from helpers import QUICK, assert_same, assert_trains_alike, outcome

accelerate = pytest.importorskip("accelerate")

BATCH = models.llama(layers=1)[1]


@pytest.fixture
def accelerator():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def decoder():
    return models.llama(layers=2, vocab_size=512)[0]


def optimized(model):
    return autoremat.optimize(model, "85%", exact=True, time_limit=QUICK)


def prepared(accelerator, order):
    if order == "optimize first":
        return accelerator.prepare(optimized(decoder()))
    return optimized(accelerator.prepare(decoder()))


def step(model):
    output = model(**BATCH)
    output.loss.backward()
    return output.loss.detach(), output.logits.detach()


ORDERS = pytest.mark.parametrize("order", ["optimize first", "prepare first"])


@ORDERS
def test_the_fp32_copy_of_the_logits_is_in_the_budget(accelerator, order):
    model = prepared(accelerator, order)
    assert_trains_alike(model, accelerator.prepare(decoder()), step)
    assert step(model)[1].dtype == torch.float32


def test_the_copy_is_in_the_budget_through_peft(accelerator):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM")
        return accelerator.prepare(peft.get_peft_model(model, config))

    assert_trains_alike(adapted(optimized(decoder())), adapted(decoder()), step)


def test_code_between_accelerate_and_the_model_sees_the_models_own_types(accelerator):
    class Outer(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x).square().sum()

    inner, inputs = models.mlp()
    plain, model = accelerator.prepare(Outer(copy.deepcopy(inner)), Outer(optimized(inner)))
    assert torch.equal(model(*inputs), plain(*inputs))


@ORDERS
def test_copies_and_unwrapping(accelerator, order):
    model, plain = prepared(accelerator, order), accelerator.prepare(decoder())
    twin = copy.deepcopy(model).requires_grad_(False)
    twin.lm_head.weight.zero_()
    assert not twin(**BATCH).logits.any()
    assert_same(outcome(model, step), outcome(plain, step))

    model, plain = (accelerator.unwrap_model(m, keep_fp32_wrapper=False) for m in (model, plain))
    assert_same(outcome(model, step), outcome(plain, step))
    loaded = pickle.loads(pickle.dumps(model))
    assert_trains_alike(loaded, plain, step, steps=1)
    assert_same(outcome(autoremat.restore(model), step), outcome(plain, step))
