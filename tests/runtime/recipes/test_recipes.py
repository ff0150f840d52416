"""A recipe is held to the tensor that it stands for, in values and in gradients."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn import functional

from autoremat.engine.recipes import Recipes
from autoremat.runtime.recipes import heads
from autoremat.stream.heads import Deferred

SHAPE, WIDTH = (4, 19), 24
LABELS = torch.randint(WIDTH, SHAPE, generator=torch.Generator().manual_seed(0))
SOME = LABELS.masked_fill(LABELS % 3 == 0, -100)
OTHER = torch.rand(*SHAPE, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def operands():
    torch.manual_seed(0)
    shapes = (*SHAPE, 3), (WIDTH, 3), (WIDTH,)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


class Step:
    def ledger(self):
        return None


RUNNER = Recipes(Step().ledger)


def recipe_of(x, weight, bias):
    head = Deferred(x.clone(), weight, weight.detach().clone(), bias.clone(), (), False)
    return heads.recipes_of([head], RUNNER)[0]


def compare(use):
    """Returns whether the recipe has been made whole."""
    found = []
    for make in (functional.linear, recipe_of):
        given = operands()
        z = make(*given)
        result = use(z)
        (result.double() * torch.randn(result.shape, dtype=torch.float64)).sum().backward()
        found.append([result.detach() + 0, *(x.grad for x in given)])
    torch.testing.assert_close(*found, equal_nan=True)
    return z.store.whole is not None


def entropy(z, labels=SOME, **options):
    return functional.cross_entropy(z.flatten(0, 1), labels.flatten(0, 1), **options)


def with_a_metric(z):
    with torch.no_grad():
        shifted = z[..., :-1, :].contiguous()
        right = (shifted.argmax(dim=-1) == LABELS[:, 1:]).sum()
        half = z / 2
    return entropy(z) * right + (z * half + z.detach().exp()).sum()


def changed_afterwards(z):
    shift = torch.ones(*SHAPE, 1, dtype=z.dtype)
    later = z + shift
    shift.add_(1)
    return later.logsumexp(-1)


WAITING = [
    lambda z: entropy(z[:, :-1], SOME[:, 1:], label_smoothing=0.1),
    lambda z: entropy(z, weight=OTHER[0, 0], label_smoothing=0.2),
    lambda z: entropy(z, reduction="none") + entropy(z, reduction="sum"),
    lambda z: entropy(z, torch.full_like(SOME, -100)),
    lambda z: entropy(z, OTHER, weight=OTHER[0, 0]),
    lambda z: functional.nll_loss(z.view(-1, WIDTH).log_softmax(1), LABELS.view(-1)),
    lambda z: functional.kl_div(z.log_softmax(-1), OTHER, reduction="batchmean"),
    lambda z: functional.mse_loss(OTHER, z),
    lambda z: (torch.tanh(z / 3) * 3).log_softmax(dim=-1).gather(2, LABELS[..., None]),
    lambda z: torch.gather(z, dim=-1, index=LABELS.unsqueeze(-1)).squeeze(-1),
    lambda z: torch.stack([torch.logsumexp(row, dim=-1) for row in z]),
    lambda z: torch.cat([(c.softmax(-1) * c).sum(-1) for c in z.reshape(-1, WIDTH).split(50)]),
    lambda z: z[SOME > 0].mean() + z[torch.tensor([2, 2]), 3:].amax(-1, keepdim=True),
    lambda z: (z.chunk(2)[0] - z.chunk(2)[1]).square().sum(),
    lambda z: (1 - z.masked_fill(SOME[..., None] < 0, 0) * OTHER[0]).to("cpu").mean(-1),
    lambda z: functional.cross_entropy(z.transpose(1, 2), SOME, reduction="none"),
    with_a_metric,
    changed_afterwards,
    lambda z: z.softmax(1).sum(0),
    lambda z: z[..., 3] + z[:, :, 1:4].sum(-1),
    lambda z: z[torch.arange(4), 0, LABELS[:, 0]],
    lambda z: (z[:1] * z).topk(3).values,
]


@pytest.mark.parametrize("use", WAITING)
def test_these_leave_it_pending(use):
    assert not compare(use)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.view_as(z)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Doubled(Reversed):
    @staticmethod
    def forward(ctx, z):
        with torch.enable_grad():
            return z * 2


def written_through_a_view(z):
    before = z * 2
    z[:, :-1].div_(3)
    z[0, 0] = 7
    return entropy(z) + entropy(before)


def hooked(z):
    z.register_hook(lambda gradient: gradient.flip(0))
    return entropy(z)


def twice(z):
    [gradient] = torch.autograd.grad(z.sin().sum(), z, create_graph=True)
    return gradient.square().sum()


def with_new_data(z):
    z.data = OTHER.clone()
    return z.logsumexp(-1)


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z.cumsum(1),
        lambda z: z.unsqueeze_(0).logsumexp(-1),
        lambda z: entropy(Reversed.apply(z)),
        written_through_a_view,
        hooked,
        twice,
        with_new_data,
    ],
)
def test_any_other_use_makes_it_whole_and_is_right(use):
    assert compare(use)


def test_one_that_a_custom_function_returns_has_that_functions_backward():
    compare(lambda z: entropy(Doubled.apply(z)))


def test_a_tiled_loss_can_be_differentiated_twice():
    found = []
    for make in (functional.linear, recipe_of):
        given = operands()
        [gradient] = torch.autograd.grad(entropy(make(*given)), given[0], create_graph=True)
        found.append(torch.autograd.grad(gradient.square().sum(), given))
    torch.testing.assert_close(*found)


def test_it_can_be_printed_saved_copied_and_handed_to_numpy():
    want = functional.linear(*operands()).detach()

    def saved(z):
        torch.save(z, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    for read in (
        saved,
        copy.deepcopy,
        lambda z: pickle.loads(pickle.dumps(z)),
        lambda z: torch.from_numpy(z.numpy()),
        lambda z: torch.tensor(z.tolist(), dtype=z.dtype),
        lambda z: torch.from_dlpack(z),
        lambda z: z.data + 0,
    ):
        got = read(recipe_of(*operands()).detach())
        assert type(got) is torch.Tensor
        torch.testing.assert_close(got, want)
    assert str(recipe_of(*operands()).detach()) == str(want)


def test_its_gradient_is_given_if_asked_for_in_time_and_refused_otherwise():
    z = recipe_of(*operands())
    z.retain_grad()
    entropy(z).backward()
    assert (z.grad + 0).abs().sum() > 0
    z = recipe_of(*operands())
    loss = entropy(z) + z.sin().sum()
    with pytest.raises(RuntimeError, match="its own gradient cannot be had"):
        torch.autograd.grad(loss, z)


def test_a_large_operand_that_has_changed_is_refused():
    other = OTHER.clone()
    product = recipe_of(*operands()) * other
    other.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        product.sum()


def test_a_label_out_of_range_raises_as_in_eager():
    with pytest.raises(IndexError, match="out of bounds"):
        entropy(recipe_of(*operands()), LABELS + 1)
