"""A step on the tape that never gets to its end leaves nothing behind."""

import contextlib
import gc
import itertools
import sys
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import autoremat

import models
from helpers import QUICK, assert_same, outcome, process_state, train_step, twins

pytestmark = pytest.mark.filterwarnings("ignore:autoremat cannot trace")


def untraceable():
    return models.Wrapped(lambda _, x: models.to_the_tape(x))


def step(model):
    return train_step(model, models.rows())


@contextlib.contextmanager
def interrupted(at=None):
    """Ctrl-C as the function with that number is entered. Gives a count of those entered."""
    calls, tracer = itertools.count(), sys.gettrace()

    def interrupt(frame, *_):
        is_ours = frame.f_globals.get("__name__", "").startswith("autoremat")
        if is_ours and next(calls) == at:
            raise KeyboardInterrupt

    sys.settrace(interrupt)
    try:
        yield calls
    finally:
        sys.settrace(tracer)


@pytest.mark.parametrize("entry", ["optimize", "within"])
def test_ctrl_c_anywhere_in_a_step(entry):
    model, plain = untraceable(), untraceable()
    run = step
    if entry == "optimize":
        autoremat.optimize(model, "70%", exact=True, time_limit=QUICK)
    else:
        run = autoremat.within("70%", time_limit=QUICK)(step)
    outcome(model, run), outcome(model, run)
    with interrupted() as calls:
        outcome(model, run)
    count, before, expected, stops = next(calls), process_state(), outcome(plain, step), 0
    for at in range(0, count, count // 24):
        try:
            with interrupted(at):
                run(model)
        except KeyboardInterrupt:
            stops += 1
        assert process_state() == before, at
        model.zero_grad()
        assert_same(outcome(model, run), expected)
    assert stops >= 24 and autoremat.report(model if entry == "optimize" else run).overhead > 0


class Storages(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not op.is_view:
            self.made.add(result.untyped_storage())
        return result


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_forward_with_no_backward_holds_nothing_once_its_result_is_gone(steps_before):
    model, plain = twins(
        untraceable(), "70%", example_inputs=models.rows() if steps_before else None
    )
    for _ in range(steps_before):
        outcome(model, step)
    model(*models.rows())
    gc.disable()
    try:
        with Storages() as seen:
            loss = model(*models.rows())
        assert len(seen.made) > 2
        del loss
        assert not seen.made
    finally:
        gc.enable()
    assert_same(outcome(model, step), outcome(plain, step))
    assert autoremat.report(model).opaque
