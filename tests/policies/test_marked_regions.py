"""`recompute` and `no_recompute`: in plain PyTorch, and as pins under `optimize`."""

import collections
import gc
import warnings
import weakref

import policy_kit as kit
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import CheckpointError

import autoremat
from autoremat import Policy, no_recompute, recompute

import helpers

Pair = collections.namedtuple("Pair", "value scale")


def directly(fn, /, *args, enable=True, **kwargs):
    return fn(*args, **kwargs)


class Marked(nn.Module):
    """`body(self, x, again, once)` with the two markers, or with plain calls in their place."""

    def __init__(self, body, marked=True):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c, self.d = (nn.Linear(8, 8) for _ in range(4))
        self.norm, self.noise = nn.BatchNorm1d(8), torch.Generator().manual_seed(5)
        self.body, self.markers = body, (recompute, no_recompute) if marked else (directly,) * 2

    def forward(self, x):
        return functional.dropout(self.body(self, x, *self.markers), 0.1).square().mean()


def early_stop(m, x, again, once):
    return again(lambda x: m.b(m.a(x).tanh()), x) + 1


def kept_in_the_middle(m, x, again, once):
    return again(lambda x: m.c(once(m.b, m.a(x).tanh()).sin()).cos(), x) + 1


def disabled(m, x, again, once):
    return again(lambda x: once(m.a, x, enable=False).sin(), x) + 1


def skipped_draw(m, x, again, once):
    def region(x):
        x = once(lambda x: functional.dropout(m.b(x)), functional.dropout(m.a(x)))
        return functional.dropout(x).sin()

    return again(region, x) + 1


def keywords_and_structures(m, x, again, once):
    def kept(parts, *, scale):
        return {"pair": Pair(m.b(parts[0][1:].T.T).sin(), scale)}

    def region(*, debug, fn):
        pair = once(kept, [m.a(debug).tanh()], scale=fn)["pair"]
        return (pair.value * pair.scale).cos()

    return again(region, debug=x, fn=2.0) + 1


def nested(m, x, again, once):
    def inner(x):
        return functional.dropout(once(lambda x: functional.dropout(m.c(x)), m.b(x))).sin()

    return again(lambda x: m.d(again(inner, m.a(x))).cos(), x) + 1


def region_in_a_kept_call(m, x, again, once):
    def kept(x):
        return m.c(again(lambda x: m.b(x).sin(), x))

    return again(lambda x: once(kept, m.a(x)).cos(), x) + 1


def own_generator(m, x, again, once):
    def shaken(x):
        return x.sin() * torch.rand(x.shape, generator=m.noise)

    return again(lambda x: shaken(once(shaken, shaken(m.a(x)))).sin(), x) + 1


def batch_norm(m, x, again, once):
    return again(lambda x: m.norm(m.a(x)).sin(), x) + 1


def autocast(m, x, again, once):
    with torch.autocast("cpu", torch.bfloat16):
        return again(lambda x: m.c(once(m.b, m.a(x).tanh())).sin(), x).float()


RERUNS = {
    early_stop: "a",
    kept_in_the_middle: "ac",
    disabled: "a",
    skipped_draw: "a",
    keywords_and_structures: "a",
    nested: "abbd",
    region_in_a_kept_call: "ab",
    own_generator: "a",
    batch_norm: "a",
    autocast: None,
}
INPUTS = (torch.randn(32, 8, generator=torch.Generator().manual_seed(0)),)


def step(model):
    return helpers.train_step(model, INPUTS)


def linear_reruns(model, plain):
    found = kit.reruns(model, plain, INPUTS)
    return "".join(name * found.get(name, 0) for name in "abcd")


@pytest.mark.parametrize("optimized", [False, True], ids=["eager", "pins"])
@pytest.mark.parametrize("body", RERUNS, ids=lambda body: body.__name__)
def test_only_what_is_marked_reruns_and_the_step_is_identical(body, optimized):
    model, plain = Marked(body), Marked(body, marked=False)
    expected = RERUNS[body]
    if optimized:
        autoremat.optimize(model, "1GiB")
        expected = expected and expected.replace("bb", "b")
    for seed in range(2):
        helpers.assert_same(helpers.outcome(model, step, seed), helpers.outcome(plain, step, seed))
    assert torch.equal(model.noise.get_state(), plain.noise.get_state())
    assert expected is None or linear_reruns(model, plain) == expected


def test_backward_works_twice_through_grad_and_to_second_order():
    def gradients(model):
        loss = model(*INPUTS)
        [first] = torch.autograd.grad(loss, model.a.weight, create_graph=True)
        (loss + first.square().sum()).backward(retain_graph=True)
        loss.backward()
        return first.detach()

    model, plain = Marked(nested), Marked(nested, marked=False)
    helpers.assert_same(helpers.outcome(model, gradients), helpers.outcome(plain, gradients))


def test_a_kept_call_holds_its_results_until_the_backward_and_never_its_inputs():
    storages = {}
    layer = nn.Linear(8, 8)

    def region(x):
        hidden = layer(x).sin()
        result = no_recompute(layer, hidden)
        for name, tensor in (("input", hidden), ("result", result)):
            storages.setdefault(name, weakref.ref(tensor.untyped_storage()))
        return result.cos()

    gc.disable()
    try:
        loss = recompute(region, *INPUTS).sum()
        assert storages["input"]() is None and storages["result"]() is not None
        loss.backward()
        assert storages["result"]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("change", [lambda x: x[1:].sin(), lambda x: no_recompute(torch.sin, x)])
def test_a_replay_that_differs_is_an_error(change):
    runs = iter([torch.sin, change])
    result = recompute(lambda x: next(runs)(x), torch.ones(4, requires_grad=True))
    with pytest.raises(CheckpointError):
        result.sum().backward()


def test_a_kept_result_that_is_changed_in_place_is_made_again():
    def body(m, x, again, once):
        return again(lambda x: once(m.b, m.a(x)).add_(1).sin(), x)

    with pytest.warns(UserWarning, match="changed in place"):
        found = helpers.outcome(Marked(body), step)
    helpers.assert_same(found, helpers.outcome(Marked(body, marked=False), step))


def test_markers_are_plain_calls_where_there_is_nothing_to_drop():
    x = torch.ones(2, requires_grad=True)
    assert no_recompute(torch.sin, x).requires_grad
    with torch.no_grad():
        assert not recompute(lambda: no_recompute(torch.sin, x)).requires_grad
    with pytest.raises(TypeError, match=r"recompute\(block, x\)"):
        recompute(x.sin())


def test_a_kept_call_holds_against_the_least_budget():
    plain, inputs = kit.poem(3, length=64)
    model, _ = kit.poem(3, length=64, run=lambda verse, x: no_recompute(verse, x))
    found = kit.reruns(autoremat.optimize(model, "min", time_limit=1), plain, inputs)
    assert not any("verses" in name for name in found)
    with pytest.raises(autoremat.BudgetError, match=r"autoremat.no_recompute\(\) around"):
        autoremat.plan(model, 0.5, inputs, time_limit=helpers.QUICK)
    with pytest.raises(ValueError, match="contradict"):
        autoremat.plan(model, None, inputs, policy=Policy(recompute="gelu"))


@pytest.mark.parametrize("traced_inside", [False, True])
def test_marks_hold_on_the_tape(traced_inside):
    def run(verse, x):
        x.sum().item()
        return verse(x) if traced_inside else recompute(verse, x)

    (plain, inputs), (model, _) = kit.poem(2), kit.poem(2, run=run)
    for verse in model.verses if traced_inside else ():
        verse.forward = lambda x, verse=verse: recompute(kit.Stanza.forward, verse, x)
    warnings.filterwarnings("ignore", "autoremat cannot trace")
    autoremat.optimize(model, "1GiB")
    linears = {f"verses.{n}.{name}": 1 for n in (0, 1) for name in ("alpha", "beta", "gamma")}
    assert kit.reruns(model, plain, inputs) == linears | {
        "attention": 2,
        "gelu": 2,
        "layer_norm": 4,
    }
    helpers.assert_trains_alike(model, plain, lambda m: helpers.train_step(m, inputs))
