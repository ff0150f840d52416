"""Autograd as usual."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoremat

import meter
import models
from helpers import assert_same, assert_trains_alike, outcome, train_step, twins


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = models.mlp(dropout=0.1)[0][:-1]
        self.norm, self.left, self.right = nn.BatchNorm1d(32), nn.Linear(32, 4), nn.Linear(32, 4)

    def forward(self, x):
        hidden = self.norm(self.trunk(x))
        left, right = self.left(hidden).tanh(), self.right(hidden).exp()
        return {"loss": left.square().mean(), "left": left, "right": right}


X = torch.randn(256, 32, generator=torch.Generator().manual_seed(0))


def _retained(model):
    output = model(X)
    output["loss"].backward(retain_graph=True)
    output["right"].mean().backward(retain_graph=True)
    output["loss"].backward()


def _two_forwards(model):
    first, second = model(X), model(X * 2)
    (first["loss"] + second["loss"]).backward()


def _grad(model):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(model(x)["loss"], [x, model.left.weight])


def _inside_a_larger_graph(model):
    x = X.clone().requires_grad_()
    hidden = x.sin()
    (model(hidden)["loss"] + hidden.cos().mean()).backward()
    return x.grad


def _scaled(model):
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), 0.1)
    scaler.scale(model(X)["loss"]).backward()
    scaler.step(optimizer)
    return model.left.weight.detach().clone()


USES = {
    "another output": lambda m: m(X)["right"].sum().backward(),
    "transposed": lambda m: (m(X)["left"].t() @ X).sin().sum().backward(),
    "all outputs": lambda m: sum(t.sin().sum() for t in m(X).values()).backward(),
    "inputs=": lambda m: m(X)["loss"].backward(inputs=[m.left.bias]),
    "retain_graph": _retained,
    "two forwards": _two_forwards,
    "autograd.grad": _grad,
    "larger graph": _inside_a_larger_graph,
    "GradScaler": _scaled,
}


@pytest.mark.parametrize("budget", ["70%", "min"])
@pytest.mark.parametrize("name", USES)
def test_matches_eager(name, budget):
    model, plain = twins(TwoHeads(), budget, time_limit=0.2)
    for seed in range(2):
        assert_same(outcome(model, USES[name], seed), outcome(plain, USES[name], seed))


@pytest.mark.parametrize("name", ["another output", "retain_graph"])
def test_an_unexpected_backward_keeps_the_budget(name):
    model, _ = twins(TwoHeads(), 400_000, example_inputs=(X,))
    assert autoremat.report(model).overhead > 0
    assert meter.peak(lambda: (USES[name](model), model.zero_grad())) <= 400_000


def test_a_second_backward_without_retain_graph():
    loss = twins(TwoHeads(), "60%")[0](X)["loss"]
    loss.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
def test_double_backward():
    def penalized(model):
        [slope] = torch.autograd.grad(model(X)["loss"], model.left.weight, create_graph=True)
        slope.square().sum().backward()
        return slope.detach()

    model, plain = twins(TwoHeads(), "min")
    for _ in range(2):
        assert_same(outcome(model, penalized), outcome(plain, penalized))


@pytest.mark.parametrize("victim", ["input", "weight", "output"])
def test_an_edit_before_the_backward_is_eagers_error(victim):
    for model in twins(TwoHeads(), "60%"):
        x = X.clone()
        output = model(x)
        with torch.no_grad():
            {"input": x, "weight": model.left.weight, "output": output["left"]}[victim].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output["loss"].backward()


def test_a_frozen_embedding_then_a_low_rank_branch():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(50, 32).requires_grad_(False)
            self.down, self.up, self.unused = nn.Linear(32, 4), nn.Linear(4, 32), nn.Linear(2, 2)

        def forward(self, ids):
            x = self.embed(ids)
            return (x + self.up(self.down(x))).tanh().sin().mean()

    model, plain = twins(Adapted(), "min")
    inputs = (torch.arange(400) % 50,)
    assert_trains_alike(model, plain, lambda m: train_step(m, inputs))
    train_step(model, inputs)
    missing = [name for name, p in model.named_parameters() if p.grad is None]
    assert missing == ["embed.weight", "unused.weight", "unused.bias"]


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("body", [lambda m, x: x, lambda m, x: x * x.max().item()])
def test_a_shared_weights_hook_fires_once(body, kind):
    model = models.Wrapped(body)
    model.after[0].weight = model.before[2].weight
    seen = [], []
    for twin, found in zip(twins(model, "min"), seen, strict=True):
        getattr(twin.after[0].weight, kind)(found.append)
        train_step(twin, models.rows())
    assert len(seen[0]) == 1
    torch.testing.assert_close(*seen, rtol=0, atol=0)


class Overwrites(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.scale = weight.exp()
        ctx.save_for_backward(x.cos())
        return x.sin() * ctx.scale

    @staticmethod
    def backward(ctx, grad):
        (cosine,) = ctx.saved_tensors
        return cosine.mul_(grad).mul_(ctx.scale), grad.sum(0)


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
@pytest.mark.parametrize(("budget", "bound"), [("100%", False), ("min", False), ("min", True)])
def test_a_custom_function_that_overwrites_what_it_saved(budget, bound):
    apply = Overwrites.apply if bound else lambda *args: Overwrites.apply(*args)
    model = models.Wrapped(lambda m, x: apply(x, m.weight), weight=nn.Parameter(torch.zeros(32)))
    model, plain = twins(model, budget)
    assert_trains_alike(model, plain, lambda m: train_step(m, models.rows()))
    assert bound or not autoremat.report(model).opaque


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_taken_over(reentrant):
    def body(model, x):
        return checkpoint(model.part, x, use_reentrant=reentrant)

    model, plain = twins(models.Wrapped(body, part=models.mlp(dropout=0.2)[0][:3]), "70%")
    with pytest.warns(UserWarning, match="takes it over"):
        assert_trains_alike(model, plain, lambda m: train_step(m, models.rows()))


def test_the_plan_is_bypassed_without_gradients_but_not_in_eval_mode():
    model, inputs = models.mlp()
    autoremat.optimize(model.eval(), "60%", time_limit=0.2)
    with torch.no_grad():
        model(*inputs)
    with pytest.raises(RuntimeError, match="no plan yet"):
        autoremat.report(model)
    train_step(model, inputs)
    assert autoremat.report(model).overhead > 0


def _stores(model, x):
    model.hidden = x
    return x.sin()


@pytest.mark.parametrize(
    "look", [torch.Tensor.retain_grad, lambda hidden: hidden.register_hook(lambda grad: grad)]
)
def test_a_gradient_that_the_plan_would_not_deliver_is_refused(look):
    model, _ = twins(models.Wrapped(_stores), "90%")
    loss = model(*models.rows())
    look(model.hidden)
    with pytest.raises(RuntimeError, match="does not stop at that tensor"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
@pytest.mark.parametrize("how", ["retain_grad in a hook", "a new leaf", "a last output"])
def test_gradients_of_activations(how):
    def keep(module, args, output):
        module.kept = output.detach().requires_grad_() if how == "a new leaf" else output
        module.kept.retain_grad()
        return module.kept

    def step(model):
        output = model(X)
        output["right"].retain_grad()
        (output["loss"] + output["right"].sum()).backward()
        return getattr(model.norm, "kept", output["right"]).grad

    model = TwoHeads()
    if how != "a last output":
        model.norm.register_forward_hook(keep)
    assert_same(*(outcome(twin, step) for twin in twins(model, "min")))


def test_an_edit_to_an_output_that_another_is_a_view_of():
    class Pooled(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return hidden, hidden[:, 0]

    model, plain = twins(Pooled(32, 8), "1MB")
    assert_same(*(outcome(m, lambda m: m(X)[0].mul_(2).sum().backward()) for m in (model, plain)))
    hidden, first = model(X)
    hidden.mul_(2)
    with pytest.raises(RuntimeError, match="shares its memory"):
        first.sum().backward()


def test_an_optimizer_that_steps_inside_the_backward():
    @torch.no_grad()
    def update(weight):
        weight.sub_(weight.grad)

    model, plain = twins(models.Wrapped(lambda m, x: x), "min")
    for weight in (*model.parameters(), *plain.parameters()):
        weight.register_post_accumulate_grad_hook(update)
    assert_trains_alike(model, plain, lambda m: train_step(m, models.rows()))


@pytest.mark.parametrize(
    "loss",
    [nn.functional.mse_loss, nn.functional.cross_entropy, lambda y, x: ((y - x) ** 2).mean()],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_common_losses_outside_the_model_fit_the_minimum(loss, dtype):
    model, plain = twins(models.mlp(depth=3)[0][:-1].to(dtype), "min")
    x = X.to(dtype)
    assert_trains_alike(model, plain, lambda m: loss(m(x).float(), X).backward(), steps=1)


def test_forward_mode_is_refused():
    model, _ = twins(TwoHeads(), "60%")
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        model(X)


def test_saved_tensor_hooks_get_a_warning():
    model, _ = twins(models.Wrapped(lambda m, x: x), "1MB")
    with torch.autograd.graph.save_on_cpu(), pytest.warns(UserWarning, match="do not apply"):
        model(*models.rows())


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_anomaly_detection_leaves_the_graph_whole():
    model, _ = twins(models.Wrapped(lambda m, x: x), "1MB")
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="nan values"):
        train_step(model, (models.rows()[0] * torch.nan,))
    assert not autoremat.report(model).opaque


@pytest.mark.parametrize("reads_a_value", [False, True])
@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
def test_gradients_that_are_wider_than_their_weights(reads_a_value):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(
                nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.GELU()) for _ in range(4)
            )

        def forward(self, x):
            for layer in [*self.layers, *self.layers]:
                x = layer(x)
            return x * x.max().item() if reads_a_value else x

    model, plain = twins(Twice().bfloat16(), "min")
    inputs = (torch.randn(128, 128).bfloat16(),)
    for dtype in (torch.bfloat16, torch.float32):
        for parameter in [*model.parameters(), *plain.parameters()]:
            parameter.grad_dtype = dtype
        assert_trains_alike(model, plain, lambda m: train_step(m, inputs))
