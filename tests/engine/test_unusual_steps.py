"""Steps that few people write: each gives the plain result, and keeps its budget or warns."""

import gc
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autoremat

import meter

V, TIGHT = 576, 2_000_000  # The plain step takes 3.6 MB, so the logits are a recipe.
G = torch.Generator().manual_seed(0)
X, Y = torch.randn(8, 64, 32, generator=G), torch.randint(V, (8, 64), generator=G)
WHOLE_LOGITS = pytest.mark.filterwarnings("ignore::autoremat.BudgetWarning")


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.head = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, V)
        self.frozen = nn.Linear(32, V, bias=False).requires_grad_(False)
        self.body = body

    def forward(self, x):
        return self.body(self, self.a(x))


def optimized(body, budget=TIGHT, **options):
    return autoremat.optimize(Net(body), budget, time_limit=0.1, **options)


def same(body, loss_of, budget=TIGHT, may_refuse=False, plain_loss_of=None):
    found = []
    for model, run in ((Net(body), plain_loss_of or loss_of), (optimized(body, budget), loss_of)):
        try:
            loss = run(model)
            loss.backward()
        except RuntimeError as error:
            if found and may_refuse and "in place" in str(error):
                return
            raise
        grads = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
        found.append(grads | {"loss": loss.detach()})
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-6)


def ce(z, y=Y):
    return F.cross_entropy(z.reshape(-1, V), y.flatten())


def logits(m, h):
    return m.head(h)


def within_budget_or_warns(step, budget):
    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        peak = meter.peak(step)
    assert peak <= budget or any(w.category is autoremat.BudgetWarning for w in caught)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def test_a_custom_function_that_works_in_place_has_its_backward():
    same(lambda m, h: Double.apply(h).sum(), lambda m: m(X))


@WHOLE_LOGITS
@pytest.mark.parametrize("view", [lambda z: z.view(-1, V), lambda z: z[:, -1]])
def test_a_write_to_returned_logits_reaches_their_returned_view(view):
    def loss_of(m):
        z, v = m(X)
        z.mul_(0.5)
        return v.square().mean()

    same(lambda m, h: (z := m.head(h), view(z)), loss_of, may_refuse=True)


def test_logits_are_no_recipe_beside_a_view_that_cannot_be_one():
    with pytest.raises(autoremat.BudgetError):
        optimized(lambda m, h: (z := m.head(h), z.mT))(X)


def test_a_head_that_is_unfrozen_after_the_forward_gets_no_gradient():
    def loss_of(m):
        z = m(X)
        m.frozen.requires_grad_(True)
        return ce(z)

    same(lambda m, h: m.frozen(h), loss_of)


def test_a_frozen_head_whose_data_is_swapped_after_the_forward():
    def loss_of(m):
        z = m(X)
        m.frozen.weight.data = m.frozen.weight.data * 2
        return m.b.bias.sum() + z.detach().square().mean()

    same(lambda m, h: m.frozen(h), loss_of)


def test_a_large_operand_that_is_detached_after_its_use():
    def loss_of(m):
        other = torch.ones(8, 64, V) * m.head.bias.sin()
        z = m(X) + other
        other.detach_()
        return ce(z)

    same(logits, loss_of)


def test_a_numpy_index_that_is_changed_after_its_use():
    def loss_of(m):
        index = np.arange(60)
        z = m(X)[:, index]
        index[:] = 0
        return ce(z, Y[:, :60])

    same(logits, loss_of, plain_loss_of=lambda m: ce(m(X)[:, :60], Y[:, :60]))


def test_a_slice_bound_that_is_changed_after_its_use():
    def loss_of(m):
        start, end = torch.tensor(0), torch.tensor(60)
        z = m(X)[:, start:end]
        start += 2
        end += 2
        return ce(z, Y[:, :60])

    same(logits, loss_of)


def test_a_large_operand_in_numpys_memory_that_is_changed_after_its_use():
    def loss_of(m):
        array = np.ones((8, 64, V), "float32")
        z = m(X) + torch.from_numpy(array)
        array[..., ::2] = 0
        return ce(z)

    same(logits, loss_of)


def test_two_losses_whose_outputs_are_no_longer_held():
    def loss_of(m):
        first, second = (2 * output for output in m(X))
        first.backward()
        return second

    same(lambda m, h: (h.sum(), m.b(X).sum()), loss_of)


def test_two_losses_in_a_block_with_a_read():
    def body(m, h):
        h.sum().item()
        return m.b(h).sum()

    model, plain = Net(body), Net(body)
    with autoremat.within(TIGHT, time_limit=0.1):
        first, second = model(X), model(X)
        first.backward()
        second.backward()
    (2 * plain(X)).backward()
    torch.testing.assert_close(model.a.weight.grad, plain.a.weight.grad)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0].square() * gradient


@WHOLE_LOGITS
def test_a_custom_function_on_logits_after_a_read():
    def body(m, h):
        z = m.head(h)
        z.logsumexp(-1).mean().item()
        return Cube.apply(z).mean()

    same(body, lambda m: m(X))


@pytest.mark.parametrize(
    "after", [lambda z: torch.mul(0.5, z), lambda z: torch.log_softmax(input=z, dim=-1)]
)
def test_logits_that_are_not_the_first_argument(after):
    same(lambda m, h: after(m.head(h)), lambda m: ce(m(X)))


def test_a_hook_on_an_output_gets_the_manuals_error_and_not_none():
    loss, hidden = optimized(lambda m, h: (m.b(h).sum(), h))(X)
    hidden.register_hook(lambda gradient: gradient * 2)
    with pytest.raises(RuntimeError, match="A hook was put"):
        loss.backward()


def extra_term(m, h):
    return h.square().mean(), m.head(h)


def step_with_extra_term(model):
    term, z = model(X)
    (term + ce(z)).backward()


def test_logits_beside_an_extra_term_are_a_recipe_once_a_backward_has_started_there():
    model = optimized(extra_term)
    with pytest.warns(autoremat.BudgetWarning):
        step_with_extra_term(model)
    step_with_extra_term(model)
    assert meter.peak(lambda: step_with_extra_term(model)) <= TIGHT


def test_the_minimum_works_for_a_piece_that_ends_at_a_read():
    def body(m, h):
        z = m.head(h).log_softmax(-1) + 0
        z[..., 0] = 0
        z.detach().sum().item()
        return z[:, -1].square().mean()

    with pytest.raises(autoremat.BudgetError) as refusal:
        optimized(body, 1_700_000, exact=True)(X).backward()
    model = optimized(body, refusal.value.minimum, exact=True)
    within_budget_or_warns(lambda: model(X).backward(), refusal.value.minimum)


def test_a_loss_on_an_output_that_is_returned_beside_a_number():
    budget = 600_000
    model = optimized(lambda m, h: (h.mean(), m.b(h)), budget)

    def step():
        term, z = model(X)
        (term + sum(z.sin().cos().sin() for _ in range(4)).mean()).backward()

    for _ in range(3):
        within_budget_or_warns(step, budget)


def test_a_second_derivative_through_a_recipe():
    model = optimized(logits, 3_500_000)

    def step():
        loss = model(X).logsumexp(-1).mean()
        (slope,) = torch.autograd.grad(loss, model.head.bias, create_graph=True)
        slope.square().sum().backward()

    within_budget_or_warns(step, 3_500_000)


def test_a_piece_that_is_moved_to_the_tape_by_a_write_after_a_read():
    def body(m, h):
        for _ in range(3):
            h = h + F.linear(F.silu(m.head(h)), m.head.weight.T)
        z = m.b(h)
        z.sum().item()
        return z.mul_(0.5).square().mean()

    model = optimized(body, 5_000_000, exact=True)
    within_budget_or_warns(lambda: model(X).backward(), 5_000_000)


def test_a_recipes_own_plan_in_a_step_on_the_tape():
    def body(m, h):
        h = h + 1
        h.sum().item()
        return m.head(h.mul_(0.5))

    model = optimized(body, 5_000_000)

    def step():
        z = model(X).transpose(0, 1).log_softmax(1)
        (z.square().mean() + z.abs().mean(-1).sum()).backward()

    within_budget_or_warns(step, 5_000_000)


def test_what_a_loss_makes_of_a_detached_output():
    model = optimized(lambda m, h: m.b(h), 600_000, exact=True)

    def step():
        z = model(X)
        targets = [(z.detach() * n).softmax(-1) for n in range(8)]
        sum((z * target).mean() for target in targets).backward()

    within_budget_or_warns(step, 600_000)


def test_a_small_piece_whose_input_is_large():
    def body(m, h):
        z = m.head(h)
        bool(z.isinf().any())
        return z.var(-1).mean() + z.mean(1).square().mean()

    model = Net(body)

    @autoremat.within(3_400_000, exact=True, time_limit=0.1)
    def step():
        model(X).backward()

    within_budget_or_warns(step, 3_400_000)


def test_the_first_step_holds_no_copy_of_the_state_of_a_models_generator():
    def first_peak(generator):
        model = optimized(lambda m, h: m.b(h).sum(), 50_000_000, exact=True)
        model.generator = generator
        gc.collect()
        return meter.peak(lambda: model(X))

    first_peak(None)
    assert first_peak(torch.Generator()) == first_peak(None)


def test_a_piece_that_runs_again_reads_a_buffer_as_it_was():
    def body(m, h):
        h = (h + m.frozen.weight[0]).tanh()
        m.frozen.weight.add_(1)
        h.sum().item()
        return m.b(h.add(1).sin()).square().mean()

    def loss_of(m):
        (slope,) = torch.autograd.grad(m(X), m.a.bias, create_graph=True)
        return slope.square().sum()

    with pytest.warns(UserWarning, match="differentiated twice"):
        same(body, loss_of, 50_000_000)
