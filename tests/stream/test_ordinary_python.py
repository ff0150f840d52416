"""Ordinary Python that a graph could miss. It runs at every step, so the step trains the same."""

import argparse
import contextlib
import ctypes
import datetime
import functools
import importlib
import os
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import autoremat

from helpers import QUICK, assert_same, outcome, peak, twins

pytestmark = pytest.mark.filterwarnings("ignore:autoremat (cannot|has to) trace")


class Around(nn.Module):
    def __init__(self, middle=lambda h, x: F.gelu(h)):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 8), middle, nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.middle(self.first(x), x))


def trains_alike(model, around=None, batch=lambda i: torch.randn(4, 8), steps=3):
    """`around(i)` prepares step i, and may give a context for its forward. Returns the report."""
    model = model if isinstance(model, nn.Module) else Around(model)
    model, plain = twins(model, "1MB")

    def step(model, i):
        with (around and around(i)) or contextlib.nullcontext():
            output = model(batch(i))
        loss = (output.values() if output.is_nested else output).square().mean()
        loss.backward()
        return loss.detach().as_subclass(torch.Tensor)

    for i in range(steps):
        assert_same(*(outcome(m, functools.partial(step, i=i), i) for m in (model, plain)))
    return autoremat.report(model)


def growing(i):
    return torch.randn(4 + i, 8)


# State.


@pytest.mark.parametrize("by_name", [False, True])
def test_a_setting_in_a_module_imported_inside_the_forward(monkeypatch, by_name):
    settings = types.ModuleType("run_settings")
    monkeypatch.setitem(sys.modules, "run_settings", settings)

    def statement(h, x):
        import run_settings

        return h * run_settings.scale

    def function(h, x):
        return h * importlib.import_module("run_settings").scale

    middle = function if by_name else statement
    assert not trains_alike(middle, lambda i: setattr(settings, "scale", 1.0 + i)).opaque


def test_a_module_first_imported_in_a_trace_holds_real_tensors(monkeypatch, tmp_path):
    (tmp_path / "late_table.py").write_text("import torch\nTABLE = torch.arange(8.0)\n")
    monkeypatch.syspath_prepend(tmp_path)

    def middle(h, x):
        from late_table import TABLE

        return h * TABLE

    assert not trains_alike(middle).opaque
    assert type(sys.modules.pop("late_table").TABLE) is torch.Tensor


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache])
def test_settings_behind_a_cached_getter(cache):
    settings = cache(lambda: types.SimpleNamespace(scale=1.0))
    change = lambda i: setattr(settings(), "scale", 1.0 + i)  # noqa: E731
    assert not trains_alike(lambda h, x: h * settings().scale, change).opaque


def test_a_cached_number_after_cache_clear():
    scales = iter([1.0, 2.0, 3.0])
    scale = functools.cache(scales.__next__)
    cached = functools.cache(lambda: scale())

    def change(i):
        if i > len(cleared):
            cleared.append((scale.cache_clear(), cached.cache_clear()))
        cached()

    cleared = []
    trains_alike(lambda h, x: h * cached(), change)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (F, "gelu", functools.partial(F.gelu, approximate="tanh")),
        (F, "gelu", F.silu),
        (torch, "tanh", torch.sigmoid),
        (torch.Tensor, "sin", lambda x: x.cos()),
        (nn.Linear, "forward", lambda self, x: x @ self.weight + self.bias),
    ],
)
def test_a_torch_function_patched_between_steps(monkeypatch, owner, name, replacement):
    patch = lambda i: monkeypatch.setattr(owner, name, replacement) if i else None  # noqa: E731
    assert not trains_alike(lambda h, x: torch.tanh(F.gelu(h)).sin(), patch, steps=2).opaque


def test_a_counter_shared_through_ctypes():
    shared = ctypes.c_double()
    trains_alike(lambda h, x: h * shared.value, lambda i: setattr(shared, "value", 1.0 + i))


def test_a_size_in_an_f_string():
    scales = {"rows_6": 2.0, "rows_7": 3.0}
    trains_alike(lambda h, x: h * scales.get(f"rows_{h.shape[0]}", 1.0), batch=growing, steps=4)


def type_of_a_local(h, x):
    rows = h.shape[0]
    return h * (2.0 if type(rows) is int and rows > 5 else 1.0)


@pytest.mark.parametrize(
    "middle",
    [type_of_a_local, lambda h, x: h * (2.0 if isinstance(h.size(0), int) and len(h) > 5 else 1.0)],
)
def test_the_type_of_a_size_is_int(middle):
    trains_alike(middle, batch=growing, steps=4)


def test_asking_the_type_of_an_option_keeps_the_symbols():
    def middle(h, x, keep=0):
        return h[:, slice(-keep, None) if isinstance(keep, int) else keep] * h.shape[0]

    assert trains_alike(middle, batch=growing, steps=4).captures == 2


# Effects.


@pytest.mark.parametrize("is_emptied", [False, True])
@pytest.mark.parametrize("kind", ["method", "function"])
def test_a_callback_is_called_at_every_step(kind, is_emptied):
    seen = []
    callback = seen.append if kind == "method" else lambda value: seen.append(value)
    model = autoremat.optimize(
        Around(lambda h, x: callback("called") or h), "1MB", time_limit=QUICK
    )
    for step in range(1, 7):
        model(torch.ones(4, 8)).mean().backward()
        assert seen == ["called"] * (1 if is_emptied else step)
        if is_emptied:
            seen.clear()


# Other tensors, modes and threads.


class Tempered(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result / 2 if func is F.gelu else result


class RoundedFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.bfloat16().float() if func is F.linear else result


class RoundedOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.bfloat16().float() if func is torch.ops.aten.addmm.default else result


class ClampedInPlace(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.addmm.default:
            result.clamp_(-0.5, 0.5)
        return result


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.count += 1
        return result


@pytest.mark.parametrize("mode", [RoundedFunctions, RoundedOperators, ClampedInPlace, Counting])
def test_a_mode_applies_only_to_the_steps_under_it(mode):
    report = trains_alike(Around(), lambda i: mode() if i == 1 else None)
    assert bool(report.opaque) == (mode in (RoundedOperators, ClampedInPlace))


def test_an_input_subclass_keeps_its_torch_function():
    trains_alike(Around(), batch=lambda i: torch.randn(4, 8).as_subclass(Tempered))


def jagged(i):
    rows = [torch.randn(length, 8) for length in (2, 3 + i, 5)]
    return torch.nested.nested_tensor(rows, layout=torch.jagged)


def test_a_jagged_batch_trains():
    trains_alike(Around(), batch=jagged)


@pytest.mark.parametrize("read", [lambda args: vars(args), lambda args: args.__dict__])
def test_settings_passed_as_a_dictionary(read):
    args = argparse.Namespace(gain=1.0)

    def scaled(h, gain):
        return h * gain

    trains_alike(lambda h, x: scaled(h, **read(args)), lambda i: setattr(args, "gain", 1.0 + i))


def in_a_pool(h, x):
    with ThreadPoolExecutor(1) as pool:
        return h - pool.submit(torch.mean, x, 0).result()


def in_a_thread(h, x):
    found = []
    thread = threading.Thread(target=lambda: found.append(x.mean(0)))
    thread.start()
    thread.join()
    return h - found[0]


@pytest.mark.parametrize("middle", [in_a_pool, in_a_thread])
def test_a_tensor_computed_in_a_worker_thread(middle):
    trains_alike(middle)


def test_a_submodule_may_be_called_in_a_thread():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = Around(), Around()

        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                left = pool.submit(self.left, x).result()
            return left + self.right(x)

    trains_alike(Towers())


def sharing_a_spectral_norm():
    """One layer used twice, whose power iteration runs once if its weight is cached."""
    model = Around()
    model.last = parametrizations.spectral_norm(model.first)
    with torch.no_grad():
        model.first.parametrizations.weight.original.normal_()
    return model


@pytest.mark.parametrize("first", [0, 1])
def test_cached_parametrizations(first):
    trains_alike(sharing_a_spectral_norm(), lambda i: parametrize.cached() if i >= first else None)


@pytest.mark.parametrize(
    "middle",
    [
        lambda h, x: h * h.prod(-1, keepdim=True),
        lambda h, x: h.cumprod(-1),
        lambda h, x: h.masked_fill(x > 0, h.mean()),
        lambda h, x: h.tanh().sgn(),
    ],
)
def test_derivatives_that_a_trace_would_change(middle):
    trains_alike(middle, steps=1)


@pytest.mark.parametrize(
    "read",
    [
        lambda: datetime.datetime.now().year,
        lambda: os.path.exists("stop"),
        lambda: np.random.default_rng(0).random(),
        lambda: globals()["QUICK"],
    ],
)
def test_the_world_outside_needs_no_tape(read):
    assert not trains_alike(lambda h, x: h * read()).opaque


@pytest.mark.parametrize(
    "reach",
    [
        lambda x: x.data_ptr(),
        lambda x: x.numpy(),
        lambda x: np.asarray(x),
        lambda x: x.untyped_storage().data_ptr(),
        lambda x: torch.utils.dlpack.to_dlpack(x),
        lambda x: torch._C.TensorBase.data_ptr(x),
    ],
)
def test_a_kernel_is_only_ever_handed_real_memory(reach):
    class Raw(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            reach(out := h * 2)
            return out

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    trains_alike(lambda h, x: Raw.apply(h))


# Memory that the graph's own operators do not show.


def holds_at_the_minimum(model, *inputs):
    def step(model):
        model(*inputs).square().mean().backward()

    autoremat.optimize(model, "min", exact=True, time_limit=QUICK)
    step(model)
    assert peak(model, step) <= autoremat.report(model).budget


def test_a_read_of_a_large_mask_is_within_the_budget():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x) if mask.sum() > 0 else x

    holds_at_the_minimum(
        Masked(32, 32), torch.randn(64, 32), torch.ones(512, 512, dtype=torch.bool)
    )


def test_a_parameters_hook_is_within_the_budget():
    model = nn.Sequential(nn.Linear(512, 512), nn.Tanh())
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    holds_at_the_minimum(model, torch.randn(16, 512))


def test_embedding_bag_with_max_is_within_the_budget():
    model = nn.Sequential(nn.EmbeddingBag(64, 64, mode="max"), nn.Linear(64, 1))
    holds_at_the_minimum(model, torch.randint(64, (2048, 4)))
