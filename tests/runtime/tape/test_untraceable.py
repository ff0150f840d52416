"""Models that cannot be traced whole."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import autoremat

import models
from helpers import assert_same, assert_trains_alike, outcome, peak, train_step, twins

pytestmark = pytest.mark.filterwarnings("ignore:autoremat cannot trace")


class Block(nn.Module):
    def __init__(self, middle=nn.Identity):
        super().__init__()
        self.norm, self.middle = nn.RMSNorm(32), middle()
        self.mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 32))

    def forward(self, x):
        x = x + self.mlp(self.norm(x))
        return x + self.middle(x)


class Stack(nn.Module):
    def __init__(self, middle=nn.Identity, between=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.between = nn.Linear(16, 32), nn.Linear(32, 2), between
        self.blocks = nn.ModuleList(Block(middle) for _ in range(6))

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = self.between(block(x))
        return self.head(x).square().mean()


class Clips(nn.Module):
    def forward(self, x):
        return models.to_the_tape(x.tanh())


class Experts(nn.Module):
    """Top 2 of 4. The scores are rounded, so that many are tied."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(32, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(4)
        )

    def forward(self, x):
        scores = self.gate(x)
        chosen = scores.detach().round().topk(2).indices
        weights, out = scores.softmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).any(-1).nonzero()[:, 0]
            if len(rows):
                out = out.index_add(0, rows, expert(x[rows]) * weights[rows, number, None])
        return out


ROWS = models.rows(512)


def step(model):
    return train_step(model, ROWS)


def sixty_percent(model):
    return int(0.6 * peak(copy.deepcopy(model), step))


@pytest.mark.parametrize(
    ("middle", "reason"),
    [(Clips, "memory"), (Experts, "shape depends")],
)
def test_the_report_names_the_module_that_cannot_be_traced(middle, reason):
    model = Stack(middle)
    model, plain = twins(model, sixty_percent(model))
    with pytest.warns(UserWarning, match=r"module 'blocks\.0\.middle' \(.*\.py:\d+\)"):
        assert_trains_alike(model, plain, step)
    report = autoremat.report(model)
    assert [name for name, _ in report.opaque] == ["blocks.0.middle"]
    assert f"not traced: blocks.0.middle, because it {report.opaque[0][1][3:]}" in str(report)
    assert reason in report.opaque[0][1]
    assert report.solves <= 3
    assert 0 < report.lower_bound <= report.overhead
    assert autoremat.verify(model, models.rows(512)).identical


def test_the_models_own_forward_needs_the_tape():
    model = Stack(between=models.to_the_tape)
    model, plain = twins(model, sixty_percent(model))
    assert_trains_alike(model, plain, step)
    assert [name for name, _ in autoremat.report(model).opaque] == [""]


@pytest.mark.parametrize("first", ["even", "skewed"])
def test_routing_that_changes_keeps_the_budget(first):
    model = Stack(Experts)
    budget = sixty_percent(model)
    model, plain = twins(model, budget)
    biases = {"even": [0.0, 0, 0, 0], "skewed": [9.0, 9, 0, 0], "one empty": [0.0, 0, 0, -9]}
    for name in (first, *biases):
        for block in (*model.blocks, *plain.blocks):
            block.middle.gate.bias.data = torch.tensor(biases[name])
        assert assert_trains_alike(model, plain, step, steps=1) <= budget
    assert autoremat.report(model).solves <= 4


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return models.to_the_tape((x * self.calls).sin().cos().tanh())


def test_a_rerun_sees_the_old_state_and_changes_none():
    model, plain = twins(Stack(Counts), "min")
    assert_trains_alike(model, plain, step, steps=3)
    assert "sin" in str([layer.reruns for layer in autoremat.report(model).layers])
    assert [block.middle.calls for block in model.blocks] == [4] * 6


class WritesABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.level += models.to_the_tape(x.detach()).abs().mean().item()
        return (x / self.level.clone()).sin()


def test_a_buffer_is_written_once():
    model, plain = twins(Stack(WritesABuffer), "min")
    assert_trains_alike(model, plain, step, steps=3)


def test_layer_drop():
    class Drops(Stack):
        def forward(self, x):
            x = self.embed(x)
            for block in self.blocks:
                x = x if torch.rand([]) < 0.4 else block(x)
            return self.head(x).square().mean()

    model, plain = twins(Drops(), sixty_percent(Stack()))
    assert_trains_alike(model, plain, step, steps=6)
    assert not autoremat.report(model).opaque


def test_shorter_inputs_reuse_the_plan():
    model = Stack(Clips)
    budget = sixty_percent(model)
    model, plain = twins(model, budget, example_inputs=ROWS)
    step(model)  # The first to start on the tape.
    solves = autoremat.report(model).solves
    for count in (500, 300, 400):
        shorter = functools.partial(train_step, inputs=models.rows(count))
        assert peak(model, shorter) <= budget
        assert_same(outcome(model, shorter), outcome(plain, shorter))
    assert autoremat.report(model).solves == solves


def _by_children(model):
    x = model.embed(*ROWS)
    for block in model.blocks:
        x = block(x)
    loss = model.head(x.relu()).square().mean()
    loss.backward()
    return loss.detach()


@pytest.mark.parametrize("middle", [nn.Identity, Clips])
def test_a_step_that_only_calls_children(middle):
    model = Stack(middle)
    budget = sixty_percent(model)
    model, plain = twins(model, budget)
    assert peak(model, _by_children) <= budget
    assert_trains_alike(model, plain, _by_children, steps=3)
    report = autoremat.report(model)
    assert report.predicted_peak > 0.8 * budget
    _by_children(model)
    assert autoremat.report(model).solves == report.solves


def test_a_childs_call_before_the_models_is_no_step_of_its_own():
    model, inputs = models.llama()

    def from_embeddings(model):
        embedded = model.get_input_embeddings()(inputs["input_ids"])
        output = model(inputs_embeds=embedded, labels=inputs["labels"])
        (output.loss + model.lm_head(embedded).mean()).backward()

    model, plain = twins(model, "50%")
    for _ in range(2):
        assert_same(outcome(model, from_embeddings), outcome(plain, from_embeddings))


def test_an_impossible_budget_is_refused_for_an_example_with_nothing_changed():
    model = Stack(WritesABuffer)
    generator = torch.get_rng_state()
    with pytest.raises(autoremat.BudgetError) as caught:
        autoremat.optimize(model, 100_000, example_inputs=ROWS, time_limit=1)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not any(model.buffers())
    assert_trains_alike(*twins(Stack(WritesABuffer), caught.value.minimum, time_limit=2), step)


def test_an_impossible_budget_finishes_the_step_that_shows_it_and_refuses_the_next():
    model, plain = twins(Stack(WritesABuffer), 100_000)
    with pytest.warns(autoremat.BudgetWarning, match="nothing more to drop"):
        assert_same(outcome(model, step), outcome(plain, step))
    with pytest.raises(autoremat.BudgetError):
        step(model)
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))


def test_the_models_own_error_comes_through():
    model = autoremat.optimize(Stack(), "60%", time_limit=0.2)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(4, 3))
    step(model)
    assert not autoremat.report(model).opaque


def test_plan_names_the_module_and_line():
    with pytest.raises(autoremat.CaptureError, match=r"'blocks\.0\.middle' \(.*\.py:\d+\)"):
        autoremat.plan(Stack(Clips), "60%", models.rows())


class Doubles(nn.Module):
    def forward(self, x):
        x *= 2
        return x.sin()


@pytest.mark.parametrize("entry", ["model", "opened model", "children"])
def test_trial_runs_stay_out_of_an_edited_inputs_history(entry):
    def edits(model):
        x = models.rows()[0].clone().requires_grad_()
        hidden = model[2](model[1](model[0](x + 1))) if entry == "children" else model(x + 1)
        hidden.square().sum().backward()
        return x.grad

    first = [Clips()] if entry == "opened model" else []
    model, plain = twins(nn.Sequential(*first, Doubles(), nn.Linear(16, 8), Doubles()), "min")
    for _ in range(3):
        assert_same(outcome(model, edits), outcome(plain, edits))


class Forces(nn.Module):
    """Differentiates its own children, as models of physics do."""

    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(32, 32), nn.Tanh())

    def forward(self, x):
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("make", [Forces, lambda: torch.jit.script(nn.Linear(32, 32))])
def test_a_module_that_differentiates_or_is_scripted(make):
    if make is not Forces and not hasattr(torch.jit, "script"):
        pytest.skip("no TorchScript")
    model, plain = (
        torch.manual_seed(0) and models.Wrapped(lambda m, x: m.part(x), part=make())
        for _ in range(2)
    )
    autoremat.optimize(model, "min", exact=True, time_limit=0.2)
    assert_trains_alike(model, plain, step)
    assert [name for name, _ in autoremat.report(model).opaque] == ["part"]


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_mixtral_with_tied_scores_and_then_an_empty_expert(implementation):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = hf.MixtralConfig(**sizes, **heads, experts_implementation=implementation)
    model, plain = twins(hf.MixtralForCausalLM(config), "70%")
    batch = models.tokens(4)
    for scale in (1, 0):  # With no weights every score is tied, and two experts get no token.
        for layer in (*model.model.layers, *plain.model.layers):
            layer.mlp.gate.weight.data *= scale
        assert_trains_alike(model, plain, lambda m: train_step(m, batch), steps=1)
    assert autoremat.report(model).solves <= (2 if implementation == "grouped_mm" else 4)
    if implementation == "grouped_mm":
        for shorter in (models.tokens(4, 51), models.tokens(4, 58)):
            assert_trains_alike(model, plain, lambda m, x=shorter: train_step(m, x), steps=1)
        assert autoremat.report(model).captures == 2


def test_a_step_that_only_calls_deeper_modules():
    model = nn.Sequential(Stack())
    budget = sixty_percent(model)
    model, plain = twins(model, budget)
    assert assert_trains_alike(model, plain, lambda m: _by_children(m[0])) <= budget


def test_an_operator_that_takes_functions():
    class Branches(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (x,))

    model, plain = twins(Stack(Branches), "70%")
    inputs = (torch.randn(64, 16),)
    step = lambda m: train_step(m, inputs)  # noqa: E731
    assert_same(outcome(model, step), outcome(plain, step))
    assert "calls cond" in autoremat.report(model).opaque[0][1]


class Rounds(TorchDispatchMode):
    """Rounds up or down at random, as an emulator of a narrow format may."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op in (torch.ops.aten.addmm.default, torch.ops.aten.mul.Tensor):
            result.mul_(64).add_(torch.rand(())).floor_().div_(64)
        return result


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def test_a_mode_around_the_forward_applies_to_its_reruns():
    def rounded(model):
        with Rounds():
            loss = model(*ROWS)
        loss.backward()
        return loss.detach()

    model, plain = twins(Stack(Clips, lambda x: _Square.apply(x.tanh()).sin()), "min")
    for _ in range(3):
        assert_same(outcome(model, rounded), outcome(plain, rounded))
    assert autoremat.report(model).overhead > 0


def test_unfreezing_gets_a_plan_of_its_own():
    model = Stack(Clips)
    budget = sixty_percent(model)
    model, plain = twins(model, budget)
    for trains in (False, True, False, True):
        for block in (*model.blocks, *plain.blocks):
            block.mlp.requires_grad_(trains)
        assert peak(model, step) <= budget
        assert_same(outcome(model, step), outcome(plain, step))
    assert autoremat.report(model).solves == 2


def test_a_tensor_that_grows_in_place_is_counted():
    class Grows(nn.Module):
        def forward(self, x):
            wide = torch.add(x.detach().repeat(1, 8), 1, out=x.new_empty(0))
            torch.zeros(1).data_ptr()
            return (x * wide[:, :32]).mean()

    def step(model):
        model(x).backward()

    x = torch.ones(256, 32)
    model, plain = twins(nn.Sequential(nn.Linear(32, 32), Grows()), "1MiB")
    step(model)
    assert autoremat.report(model).unplanned_peak == pytest.approx(peak(plain, step), rel=0.03)
