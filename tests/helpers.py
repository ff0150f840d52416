"""Runs a model beside a plain twin. Peaks come from the outside meter, never from the planner."""

import builtins
import copy
import gc
import logging
import sys

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

import autoremat
from autoremat import compat
from autoremat.engine.patch import find

import meter

QUICK = 0.4
"""A time limit for tests that need a valid plan and not the best one."""


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


def loss_of(output):
    if isinstance(output, dict) and "loss" in output:
        return output["loss"]
    output = output if isinstance(output, torch.Tensor) else output[0]
    return output.float().pow(2).mean() if output.dim() else output


def train_step(model, inputs):
    loss = loss_of(call(model, inputs))
    loss.backward()
    return loss.detach()


class Rounded(dict):
    """The results of a model that may have tiles and fused operators."""


def results_of(model, found):
    options = [patch.options for patch in map(find, model.modules()) if patch]
    return found if all(each.exact for each in options) else Rounded(found)


def outcome(model, step, seed=1):
    """Everything that one step decides, by name. The gradients are cleared afterwards."""
    torch.manual_seed(seed)
    found = {"result": step(model), "generator": torch.get_rng_state()}
    found |= {f"grad {name}": p.grad for name, p in model.named_parameters()}
    found |= {f"buffer {name}": b.clone() for name, b in model.named_buffers()}
    model.zero_grad()
    return results_of(model, found)


def assert_same(ours, plain, **tolerance):
    assert ours.keys() == plain.keys()
    rounding = 1e-5 * isinstance(ours, Rounded)
    tolerance = tolerance or {"rtol": 10 * rounding, "atol": rounding}
    torch.testing.assert_close(ours, plain, equal_nan=True, **tolerance)


def peak(model, step):
    model.zero_grad()
    device = next(model.parameters()).device.type
    return meter.peak(lambda: (step(model), model.zero_grad()), device)


def twins(model, budget, **options):
    """`model` optimized, and a plain copy of it."""
    plain = copy.deepcopy(model)
    return autoremat.optimize(model, budget, **{"time_limit": QUICK} | options), plain


def assert_trains_alike(model, plain, step, steps=2):
    """The same steps, within the budget and the predicted peak. Returns the measured peak."""
    for seed in range(steps):
        assert_same(outcome(model, step, seed), outcome(plain, step, seed))
    measured = peak(model, step)
    step(plain)
    plain.zero_grad()
    report = autoremat.report(model)
    assert measured <= report.predicted_peak <= report.budget
    return measured


def check(model, inputs, budget, **options):
    """Optimize `model`, and hold it to a plain twin. Returns the report and the measured peak."""
    model, plain = twins(model, budget, **options)
    measured = assert_trains_alike(model, plain, lambda m: train_step(m, inputs))
    return autoremat.report(model), measured


def process_state():
    owners = (builtins, logging.Logger, nn.Module, nn.functional, torch.SymInt, CheckpointFunction)
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return {
        "attributes": [dict(vars(owner)) for owner in (*owners, compat.FUNCTION_APPLY[0])],
        "functions": (torch.get_rng_state, torch.Tensor.numpy, torch.Tensor.data_ptr),
        "profile": sys.getprofile(),
        "collector": gc.isenabled(),
        "stance": frames and frames._stance.stance,
        "modes": (compat.function_modes(), compat.dispatch_modes(), compat.saved_tensor_packer()),
        "switches": (torch.is_grad_enabled(), torch._C._get_torch_function_state()),
        "keys": str(torch._C._dispatch_tls_local_exclude_set()),
    }
