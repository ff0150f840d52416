"""Patches to the process exist only while tracing, whatever threads and Ctrl-C do."""

import gc
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import autoremat
from autoremat import compat
from autoremat.compat import patches

import models
from helpers import assert_same, process_state, twins


def test_a_patch_serves_only_its_thread_and_goes_with_its_last_user():
    owner = types.SimpleNamespace(f=lambda: "plain")
    original, entered, left = owner.f, threading.Event(), threading.Event()

    def other():
        assert owner.f() == "plain"
        with patches.patched(owner, "f", lambda f: f"other {f()}"):
            entered.set()
            assert left.wait(60)
            return owner.f()

    with ThreadPoolExecutor(1) as pool:
        with patches.patched(owner, "f", lambda f: f"first {f()}"):
            result = pool.submit(other)
            assert entered.wait(60)
            with patches.patched(owner, "f", lambda f: f"inner {f()}"):
                assert owner.f() == "inner first plain"
        assert owner.f() == "plain"
        left.set()
        assert result.result() == "other plain"
    assert owner.f is original


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
def test_two_threads_plan_at_once():
    bodies = (lambda m, x: x.sin(), lambda m, x: models.to_the_tape(x))
    pairs = [twins(models.Wrapped(body), "1MB") for body in bodies]
    start, inputs = threading.Barrier(2), models.rows()
    autoremat.optimize(nn.Linear(8, 8), "1MB")(torch.ones(2, 8))  # Imports patch torch too.
    before = process_state()

    def gradients(model):
        found = torch.autograd.grad(model(*inputs), [*model.parameters()])
        return dict(enumerate(found))

    def train(model):
        start.wait(60)
        return [gradients(model) for _ in range(2)]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(train, (model for model, _ in pairs)))
    assert process_state() == before
    for steps, (_, plain) in zip(results, pairs, strict=True):
        for step in steps:
            assert_same(step, gradients(plain))


def test_a_planned_step_patches_nothing():
    class Looks(compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add((gc.isenabled(), type(getattr), sys.getprofile()))
            return func(*args, **(kwargs or {}))

    model, seen = autoremat.optimize(nn.Linear(8, 8), "1MB"), set()
    for _ in range(2):
        model(torch.ones(2, 8)).mean().backward()
    with Looks():
        model(torch.ones(2, 8)).mean().backward()
    assert seen == {(True, type(len), None)}


def test_ctrl_c_at_the_edge_of_any_block_leaves_nothing_behind():
    """A signal is handled as a function is entered, so also before a block's exit has begun."""
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.ones(2, 8)

    def capture(stop=None):
        places = {}

        def interrupt(frame, event, _):
            caller = frame.f_back
            is_edge = frame.f_code.co_name in ("__enter__", "__exit__", "_release", "take_out")
            if is_edge and caller is not None:
                while caller.f_back and caller.f_globals["__name__"] == "contextlib":
                    caller = caller.f_back
                place = frame.f_code.co_name, caller.f_code.co_filename, caller.f_lineno
                places[place] = caller.f_globals["__name__"].startswith("autoremat")
                if place == stop:
                    raise KeyboardInterrupt

        tracer, planned = sys.gettrace(), autoremat.optimize(model, "1MB")
        sys.settrace(interrupt)
        try:
            planned(x)
        finally:
            sys.settrace(tracer)
        return [place for place, is_ours in places.items() if is_ours]

    capture()
    before, places = process_state(), capture()
    assert len(places) > 20
    for place in places:
        with pytest.raises(KeyboardInterrupt) as caught:
            capture(place)
        assert process_state() == before, place
        del caught
        assert process_state() == before, place
    assert capture() == places
