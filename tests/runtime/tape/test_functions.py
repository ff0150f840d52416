"""Custom autograd functions whose kernels the dispatcher does not see."""

import ctypes
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function

import autoremat

import whole_steps
from helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:autoremat cannot trace")


def raw(tensor):
    """Its memory, by the pointer that a Triton or ctypes launch would ask for."""
    return _floats(tensor.data_ptr(), tensor)


def hidden(tensor):
    """As `raw`, as an extension in C++ would get it: no Python method is called."""
    return _floats(torch._C.TensorBase.data_ptr(tensor), tensor)


def _floats(address, tensor):
    return np.frombuffer((ctypes.c_float * tensor.numel()).from_address(address), np.float32)


class ScalesItsInput(Function):
    @staticmethod
    def forward(ctx, x, memory):
        memory.of(x)[:] *= 1.05
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * 1.05, None


class SpoilsItsInput(Function):
    @staticmethod
    def forward(ctx, x, memory):
        result = torch.empty_like(x)
        memory.of(result)[:] = 2 * memory.of(x)
        memory.of(x)[:] += 1
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


class SquaresAndReusesWhatItSaved(Function):
    @staticmethod
    def forward(ctx, x, memory):
        ctx.save_for_backward(x)
        ctx.memory = memory.of
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        [x], grad = ctx.saved_tensors, grad.contiguous()
        ctx.memory(x)[:] *= 2 * ctx.memory(grad)
        return x, None


class SquaresAndReusesAnAttribute(Function):
    @staticmethod
    def forward(ctx, x, memory):
        ctx.x, ctx.memory = x.detach(), memory.of
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous()
        ctx.memory(ctx.x)[:] *= 2 * ctx.memory(grad)
        return ctx.x, None


class DrawsInPython(Function):
    @staticmethod
    def forward(ctx, x, memory):
        ctx.factor = 1 + random.random() / 8
        result = torch.empty_like(x)
        memory.of(result)[:] = ctx.factor * memory.of(x)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


class MovesAStateOn(Function):
    @staticmethod
    def forward(ctx, x, state, memory):
        state = state.level if isinstance(state, Holder) else state
        memory.of(state)[:] += 0.125
        result = torch.empty_like(x)
        memory.of(result)[:] = memory.of(x) + memory.of(state)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad, None, None


class Holder:
    def __init__(self, level):
        self.level = level


class Around(nn.Module):
    """Cheap and large results on both sides of the function, which a plan wants to recompute."""

    def __init__(self, apply):
        super().__init__()
        self.function = apply
        self.register_buffer("buffer", torch.zeros(1))
        self.weight = nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, x):
        x = x * 0.5
        before = (x * 0.5).sin().cos()
        return self.function(self, x).tanh().sin() + before + (x + 1).cos()


def plainly(function):
    return lambda memory: lambda _, x: function.apply(x, memory)


CALLS = {
    "scales its input": plainly(ScalesItsInput),
    "spoils its input": plainly(SpoilsItsInput),
    "reuses what it saved": plainly(SquaresAndReusesWhatItSaved),
    "reuses an attribute": plainly(SquaresAndReusesAnAttribute),
    "draws in Python": plainly(DrawsInPython),
    "a buffer": lambda memory: lambda m, x: MovesAStateOn.apply(x, m.buffer, memory),
    "a weight": lambda memory: lambda m, x: MovesAStateOn.apply(x, m.weight, memory),
    "other state": lambda memory: lambda m, x: MovesAStateOn.apply(x, Holder(m.buffer), memory),
}


def maker(name, way):
    def make():
        random.seed(0)
        # A function that is given a callable is never recomputed.
        call, x = CALLS[name](types.SimpleNamespace(of=way)), torch.randn(512, 32)
        model = nn.Sequential(*(whole_steps.block(32, lambda: Around(call)) for _ in range(4)))
        return model, lambda _: model(x).square().mean()

    return make


@pytest.mark.parametrize("name", CALLS)
def test_an_unseen_write_leaves_the_gradients_right(name):
    _, plain, _ = whole_steps.run(maker(name, raw), 3)
    model, ours, _ = whole_steps.run(maker(name, raw), 3, "min", time_limit=0.3)
    assert_same(ours, plain)
    assert "cos" in str([layer.reruns for layer in autoremat.report(model).layers])


@pytest.mark.parametrize("name", [name for name in CALLS if name != "other state"])
def test_so_does_one_from_an_extension(name):
    def gradients(wrap):
        torch.manual_seed(0)
        model, loss_of = maker(name, hidden)()
        step = wrap(lambda: torch.autograd.grad(loss_of(0), model[0][0].weight)[0])
        return {number: step() for number in range(3)}

    assert_same(gradients(autoremat.within("min", time_limit=0.3)), gradients(lambda step: step))


def test_a_function_that_overwrites_its_input_is_recomputed():
    report = whole_steps.fits(maker("scales its input", raw), 0.45)
    assert "ScalesItsInput" in str([layer.reruns for layer in report.layers])


def test_a_backward_gets_the_very_weight_that_was_saved():
    """Libraries keep state on it, as DeepSpeed and Megatron do."""

    class Scales(Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            saved.extend(ctx.saved_tensors)
            return grad, grad

    saved, weight = [], nn.Parameter(torch.ones(4))
    with autoremat.within("1MiB"):
        Scales.apply(torch.ones(4), weight).sum().backward()
    assert len(saved) == 1 and saved[0] is weight
