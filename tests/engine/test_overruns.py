"""Whatever a step does, it fits its budget, is refused, or warns."""

import contextlib
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import autoremat

import meter

MIB = 2**20
WORDS = 2048


def stack(width=16, depth=8):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh())))


def watched(step):
    """Its peak, and whether it has warned."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        peak = meter.peak(step)
    return peak, any(each.category is autoremat.BudgetWarning for each in caught)


def assert_none_is_silent(model, steps, budget):
    """Up to the first that is refused."""
    with contextlib.suppress(autoremat.BudgetError):
        for step in steps:
            peak, has_warned = watched(step)
            assert has_warned or peak <= budget
            model.zero_grad()


def assert_fits_or_warns(make, share, steps=2):
    """At `share` of the plain peak, or else at the minimum that the refusal gives."""

    def train(budget):
        model, step = make()
        autoremat.optimize(model, budget, time_limit=0.2)
        for _ in range(steps):
            peak, has_warned = watched(step)
            assert has_warned or peak <= budget
            model.zero_grad()

    try:
        train(int(share * meter.peak(make()[1])))
    except autoremat.BudgetError as error:
        train(error.minimum)


def test_an_lstm_at_new_lengths():
    model = nn.LSTM(32, 32, 4, dropout=0.1)
    batches = [torch.randn(12, length, 32) for length in (64, 56, 48)]
    steps = [lambda x=x: model(x)[0].square().mean().backward() for x in batches]
    budget = int(0.6 * meter.peak(steps[0]))
    model.zero_grad()
    assert_none_is_silent(autoremat.optimize(model, budget, time_limit=1), steps, budget)


def test_a_loss_that_grows_in_a_later_step():
    model, x = autoremat.optimize(stack(64, 16), 4 * MIB, time_limit=1), torch.randn(1024, 64)

    def contrastive():
        h = model(x)
        functional.cross_entropy(h[:192] @ h.T, torch.arange(192)).backward()

    steps = [lambda: model(x).mean().backward(), contrastive, contrastive]
    assert_none_is_silent(model, steps, 4 * MIB)


def test_a_teacher_that_leaves_too_little(tmp_path):
    lightning = pytest.importorskip("lightning")
    teacher, seen = nn.Linear(64, 448).requires_grad_(False), []

    class Distilled(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.student = stack(64)

        def training_step(self, x):
            with torch.no_grad():
                target = teacher(x)
            return self.student(x).square().mean() * target.mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Metered(lightning.Callback):
        def on_train_start(self, trainer, module):
            loop = trainer.fit_loop.epoch_loop.automatic_optimization
            run = loop.run
            loop.run = lambda *given: seen.append(watched(lambda: run(*given))) or {}

    callbacks = [autoremat.integrations.LightningCallback(2 * MIB, time_limit=1), Metered()]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=callbacks, barebones=True,
        default_root_dir=tmp_path,
    )  # fmt: skip
    with contextlib.suppress(autoremat.BudgetError):
        trainer.fit(Distilled(), torch.utils.data.DataLoader(torch.randn(4096, 64), 1024))
    assert all(has_warned or peak <= 2 * MIB for peak, has_warned in seen)


def cached_loss(model, x):
    """As sentence-transformers has them: it embeds without gradients, and again from a hook."""
    with torch.no_grad():
        loss = torch.cat([model(part).mean(1) for part in x.chunk(2)]).logsumexp(0)

    @torch.enable_grad()
    def again(_):
        for part in x.chunk(2):
            model(part).mean().backward()

    loss.requires_grad_().register_hook(again)
    return loss


def test_a_hook_that_calls_the_model_is_in_the_step():
    model, plain, x = stack(64, 24), stack(64, 24), torch.randn(2048, 64)
    plain.load_state_dict(model.state_dict())
    autoremat.optimize(model, 4 * MIB, time_limit=1)
    for _ in range(3):
        model.zero_grad()
        assert meter.peak(lambda: cached_loss(model, x).backward()) <= 4 * MIB
    cached_loss(plain, x).backward()
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


def test_a_hook_that_calls_the_model_under_the_callback(tmp_path):
    hf, peaks = pytest.importorskip("transformers"), []

    class Cached(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return cached_loss(model, inputs["input"])

        def training_step(self, *given):
            step, losses = super().training_step, []
            peaks.append(meter.peak(lambda: losses.append(step(*given))))
            return losses[0]

    settings = hf.TrainingArguments(
        tmp_path, max_steps=3, per_device_train_batch_size=2048, use_cpu=True, report_to=[]
    )
    callbacks = [autoremat.integrations.TrainerCallback(4 * MIB, time_limit=1)]
    rows = [{"input": row} for row in torch.randn(2048, 64)]
    Cached(stack(64, 24), settings, train_dataset=rows, callbacks=callbacks).train()
    assert len(peaks) == 3 and max(peaks) <= 4 * MIB


def test_hooks_that_keep_their_gradients_lose_the_bet_with_a_warning():
    model, x = stack(256, 16), torch.randn(16, 256)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda _: None)
    autoremat.optimize(model, 3 * MIB, time_limit=0.2)
    with pytest.warns(autoremat.BudgetWarning):
        model(x).sum().backward()
    with pytest.raises(autoremat.BudgetError):
        model(x)


def test_with_room_to_spare_no_length_is_solved():
    model = autoremat.optimize(stack(), "1GiB")
    for rows in (512, 300, 450, 120, 500, 380):
        model(torch.randn(rows, 16)).square().mean().backward()
    assert autoremat.report(model).solves <= 1


class Language(nn.Module):
    def __init__(self, loss, reads):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        self.mlp = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 16))
        self.loss, self.reads = loss, reads

    def forward(self, ids):
        h = self.embed(ids)
        h = h + self.mlp(h)
        if self.reads and h.sum().item() > 1e30:
            h = 2 * h
        return self.loss(self.head(h), ids)


def language(inside=lambda z, _: z, outside=lambda z, _: z, reads=False):
    def make():
        torch.manual_seed(0)
        model, ids = Language(inside, reads), torch.randint(WORDS, (4, 64))
        return model, lambda: outside(model(ids), ids).backward()

    return make


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: functional.cross_entropy(z.transpose(1, 2), y),
        lambda z, y: functional.cross_entropy(z.div_(2).flatten(0, 1), y.flatten()),
    ],
    ids=["transposed", "in_place"],
)
def test_a_recipe_that_is_used_in_an_unusual_way(loss, reads):
    assert_fits_or_warns(language(outside=loss, reads=reads), 0.35)


def test_masked_rows_inside_the_model(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOREMAT_CACHE_DIR", str(tmp_path))
    mask = torch.rand(4, 64, generator=torch.Generator().manual_seed(0)) > 0.3
    assert_fits_or_warns(language(lambda z, y: functional.cross_entropy(z[mask], y[mask])), 0.35)


def test_two_backward_passes_through_a_read():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 16)
            self.mlp = nn.Sequential(nn.Linear(16, 128), nn.Softmax(0), nn.Linear(128, 16))

        def forward(self, x):
            first = self.first(x)[:, None]
            h = 4 * self.mlp(first.sin())
            y = self.last(h)
            y = y.sin() if y.sum().item() < 1e30 else y
            y = functional.scaled_dot_product_attention(y, first, first, is_causal=True)
            return y.sin() + y, h.mean()

    def make():
        model, x = Net(), torch.randn(4, 96, 16)

        def step():
            y, extra = model(x)
            loss = y.square().mean() + extra
            extra.backward(retain_graph=True)
            loss.backward()

        return model, step

    assert_fits_or_warns(make, 0.6, steps=3)


@pytest.mark.parametrize("length", [1000, 450])
def test_a_short_batch_fits_where_a_long_one_does(length):
    class Net(nn.Sequential):
        def forward(self, x):
            x = self[0](x).tanh()
            return self[1](x if x.sum().item() < 1e30 else -x)

    model = autoremat.optimize(Net(nn.Linear(16, 16), nn.Linear(16, 512)), 2_500_000)
    x, y = torch.randn(length, 16), torch.randint(512, (length,))
    for _ in range(3):
        assert meter.peak(lambda: functional.cross_entropy(model(x), y).backward()) <= 2_500_000


def test_a_long_recurrence_does_not_keep_the_search_going():
    class Net(nn.Linear):
        def forward(self, x):
            for _ in range(2000):
                x = functional.linear(x, self.weight, self.bias).tanh() + x * 0.5
            return x.square().mean()

    model = autoremat.optimize(Net(16, 16), 9_840_000, time_limit=2)
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("The search does not end."))
    signal.setitimer(signal.ITIMER_VIRTUAL, 120)
    try:
        model(torch.randn(128, 16)).backward()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert autoremat.report(model).predicted_peak <= 9_840_000


def test_a_model_with_no_regular_layers():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
            self.up, self.gate = nn.Linear(16, 128), nn.Linear(16, 128)
            self.down = nn.Linear(128, 16)

        def forward(self, x):
            first = self.layers[0](x)
            second = checkpoint(lambda h: self.layers[1](h).sin(), first, use_reentrant=False)
            h = self.down(functional.dropout(self.up(first + second).relu_(), 0.2))
            h = self.down((wide := self.up(h))[..., :64].repeat(1, 1, 2) * wide.sigmoid())
            h = self.down(((wide := self.up(h)) - wide.mean(0, keepdim=True)).tanh())
            return self.down(functional.silu(self.up(h)) * self.gate(second)), h.mean()

    def step(x):
        y, extra = model(x)
        (model(y)[0].square().mean() + extra).backward()

    warnings.filterwarnings("ignore", "The model uses activation checkpointing")
    model = autoremat.optimize(Net(), 4_204_924, time_limit=0.2)
    batches = [torch.randn(4, length, 16) for length in (96, 64, 80)]
    assert_none_is_silent(model, [lambda x=x: step(x) for x in batches], 4_204_924)


def test_the_launchers_last_line_has_the_budget_that_was_given(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import torch
from torch import nn

layers = nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(32, 32), nn.GELU())))
optimizer = torch.optim.SGD(layers.parameters(), 0.1)
for _ in range(3):
    x = torch.randn(2048, 32)
    for layer in layers:
        x = layer(x)
    x.square().mean().backward()
""")
    run = [sys.executable, "-m", "autoremat", "run", "--budget", "2MiB", "--time-limit", "0.2"]
    done = subprocess.run([*run, str(script)], capture_output=True, text=True, timeout=120)
    assert "budget of 2.0 MiB" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("budget", [100 * 2**20, 1.0])
def test_a_loss_far_larger_than_a_roomy_step_warns(budget):
    model, x = (
        autoremat.optimize(nn.Sequential(nn.Linear(64, 64), nn.Tanh()), budget),
        torch.randn(4096, 64),
    )
    with pytest.warns(autoremat.BudgetWarning):
        h = model(x)
        nn.functional.cross_entropy(h @ h.T, torch.arange(4096)).backward()


def test_a_first_step_that_measures_above_its_minimum_warns(empty_cache):
    class Summed(nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(-1).detach().sum(-1) * self.bias[0]

    model, x = autoremat.optimize(Summed(8, 1024), "min"), torch.randn(1021, 8)
    with pytest.warns(autoremat.BudgetWarning, match="no size yet"):
        first = meter.peak(lambda: model(x).square().mean().backward())
    assert first > autoremat.report(model).budget
