"""Unusual but legal steps give plain PyTorch's gradients."""

import pytest
import torch
from stream_kit import assert_close_in_norm, copies
from torch import nn
from torch.nn import functional

import autoremat

WIDTH, VOCABULARY = 16, 2048
RECIPE_BUDGET = 3_100_000
"""Too little for the loss to run on whole logits."""
TIME_LIMIT = 0.2


def gradients(make, budget=None, in_block=False):
    """Those of two steps. `make()` gives a model and its step."""
    torch.manual_seed(0)
    model, step = make()
    if budget and in_block:
        step = autoremat.within(budget, time_limit=TIME_LIMIT)(step)
    elif budget:
        autoremat.optimize(model, budget, time_limit=TIME_LIMIT)
    found = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        step()
        found.append(copies(p.grad for p in model.parameters()))
        model.zero_grad()
    return found


def assert_same_gradients(make, budget, may_refuse=False, in_block=False):
    """With `may_refuse`, an error other than `BudgetError` passes too, since it is not silent."""
    plain = gradients(make)
    try:
        ours = gradients(make, budget, in_block)
    except RuntimeError as error:
        if may_refuse and not isinstance(error, autoremat.BudgetError):
            return
        raise
    assert_close_in_norm(ours, plain, 1e-4)


def stack(make_layers):
    return nn.Sequential(*(layer for _ in range(5) for layer in make_layers()))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(8 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, labels):
        hidden = self.embedding(ids)
        hidden = hidden + self.down(functional.gelu(self.up(hidden)))
        return self.head(hidden)


def with_loss_outside(loss_of):
    def make():
        model, (ids, labels) = LanguageModel(), torch.randint(VOCABULARY, (2, 4, 64))

        def step():
            logits = model(ids, labels)
            loss_of(logits, labels).backward()

        return model, step

    return make


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("in_block", [False, True], ids=["optimize", "within"])
def test_a_numpy_buffer_that_is_refilled_before_the_backward(in_block):
    """Plain PyTorch saves nothing of the input here, so its gradient is the true one."""

    def make():
        norm = nn.LayerNorm(16, elementwise_affine=False)
        model = nn.Sequential(norm, stack(lambda: (nn.Linear(16, 16), nn.Tanh())))
        views, buffer = torch.randn(2, 2048, 16).numpy(), torch.zeros(2048, 16).numpy()

        def step():
            loss = 0
            for view in views:
                buffer[:] = view
                loss = loss + model(torch.from_numpy(buffer)).square().mean()
            loss.backward()

        return model, step

    assert_same_gradients(make, "min", may_refuse=True, in_block=in_block)


def test_batch_norm_in_eval_mode_and_then_in_train_mode():
    """The second call moves the running statistics, and their version stays as it was."""

    def make():
        model = stack(lambda: (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh()))
        x = torch.randn(2048, 16)

        def step():
            first = model.eval()(x).square().mean()
            (first + model.train()(x * 3 + 1).square().mean()).backward()

        return model, step

    assert_same_gradients(make, "min", may_refuse=True)


def test_byte_labels_on_a_recipe():
    """The uint8 156 compares equal to -100, and must still count in the mean's denominator."""

    def loss_of(logits, labels):
        return cross_entropy(logits, (labels % 4 + 154).to(torch.uint8))

    assert_same_gradients(with_loss_outside(loss_of), RECIPE_BUDGET)


@pytest.mark.filterwarnings("ignore::autoremat.BudgetWarning")  # The hook needs it whole.
def test_a_hook_on_the_node_of_a_recipe():
    def loss_of(logits, labels):
        logits.grad_fn.register_prehook(lambda grads: (grads[0] * 3,))
        return cross_entropy(logits, labels)

    assert_same_gradients(with_loss_outside(loss_of), RECIPE_BUDGET, may_refuse=True)


def test_a_discriminator_with_spectral_norm_takes_two_batches():
    def make():
        spectral_norm = nn.utils.parametrizations.spectral_norm
        model = stack(lambda: (spectral_norm(nn.Linear(16, 16)), nn.Tanh()))
        real, fake = torch.randn(2, 2048, 16)
        return model, lambda: (model(real).square().mean() - model(fake).mean()).backward()

    assert_same_gradients(make, "min")
