"""Makes a random training loop from a seed, and runs it beside plain PyTorch.

A loop is Python source, put together from the lines in the tables below. Any line can be left out,
which is how a failing loop is shrunk. `check` finds these faults:

- wrong: a loss, a value read, a gradient, a buffer or a generator's state differs
- error: one that plain PyTorch does not raise, other than `BudgetError`
- minimum: the budget that a `BudgetError` names is refused at the same step
- overrun: the allocator's peak is above the budget, and there is no `BudgetWarning`
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import random
import re
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autoremat
from autoremat.devices import Device
from autoremat.passes.variants.changes import Tile
from autoremat.passes.variants.tile import seeds
from autoremat.planning import choices

import meter

BATCH, WIDTH, CLASSES = 8, 32, 576
"""With 64 positions, the logits are large enough to come back as a recipe."""
ROUNDING = 2e-4
"""Of a tensor's largest element."""
NOT_FROM_OUTPUTS = 16 << 10
"""The most that a loss here makes without the model's outputs: masks of the labels, and the states
of generators. Under `optimize` alone that is no part of the step."""

# In the model: `h` is the activation, `s` an earlier one, and `aux` a term of the loss.
LAYERS = (
    "h = m.a(h).tanh()",
    "h = F.gelu(m.b(h))",
    "h = h + m.down(F.silu(m.up(m.norm(h))))",
    "h = m.down(m.up(h).sigmoid() * m.up(s))",
    "h = F.scaled_dot_product_attention(*[m.a(h)[:, None]] * 3, is_causal=True)[:, 0]",
    "h, s = h + s, h",
)
_BY_HEAD = "m.{}.view(*h.shape[:2], 4, -1).transpose(1, 2)"
ATTENTIONS = tuple(
    f"h = h + m.b(F.scaled_dot_product_attention({q}, {k}, {k}.sin(){more})"
    ".transpose(1, 2).flatten(2))"
    for q in [_BY_HEAD.format("a(h)")]
    for k, more in [
        (_BY_HEAD.format("b(s)"), ", is_causal=True"),
        (_BY_HEAD.format("b(h)") + "[:, :2]", ", enable_gqa=True"),
        (_BY_HEAD.format("a(s)"), ", (y >= 0)[:, None, None]"),
    ]
)
VIEWS = (
    "h = h.transpose(0, 1).sin().transpose(0, 1)",
    "h = torch.cat(h.chunk(2, -1)[::-1], -1)",
    "h = h * h[:, :1].expand_as(h).sigmoid()",
    "h = torch.stack([row.cos() for row in h])",
    "s = h[:, :, :]",
    "h = h + h.detach().flip(1)",
)
WRITES = (
    "h = m.a(h).relu_()",
    "h = h * 2; h[:, ::2] *= 0.5",
    "h = h + 1; s = h.view(h.shape); h.mul_(0.5)",
    "h = m.b(h); h[:, 0] = s[:, 1]",
    "h = h.clone(); h.detach().clamp_(-1, 1)",
    "h = m.batch_norm(h.transpose(1, 2)).transpose(1, 2)",
    "m.average.lerp_(h.detach().mean((0, 1)), 0.5); h = h + m.average",
    "h = h + m.average; m.average.add_(0.1)",
    "h = h + F.embedding(y.clamp(0) % 8, m.table, max_norm=1.0)",
    "h = h + 1; seen(h.sum().item()); h.mul_(0.5); seen(h.sum().item())",
)
DRAWS = (
    "h = F.dropout(m.a(h), 0.3).tanh()",
    "h = h * torch.rand_like(h)",
    "h = h + torch.randn(h.shape, generator=m.generator)",
    "h = h[:, torch.randperm(h.shape[1])]",
    "h = h * torch.empty_like(h).bernoulli_(0.8)",
    "h = F.rrelu(h, training=True)",
    "if torch.rand(()) < 0.8: h = m.b(h)",
    "torch.manual_seed(t); h = F.dropout(h, 0.2)",
    "with torch.random.fork_rng(): h = F.dropout(h, 0.2)",
    "seen(torch.get_rng_state().sum().item())",
    "h = checkpoint(lambda v: F.dropout(m.a(v), 0.2).sin(), h, use_reentrant=False)",
)
FUNCTIONS = (
    "h = Cube.apply(h.tanh())",
    "h = Reverse.apply(h)",
    "h = Noisy.apply(h)",
    "h = Double.apply(h + 1)",
    "h = h + 1; h.register_hook(lambda g: g * 0.5)",
    "h = h.sin(); h.register_hook(lambda g: seen(g.abs().sum().item()))",
    "with torch.no_grad(): s = m.b(h)",
)
READS = (
    "seen(h.abs().mean().item())",
    "seen(h[0, 0].tolist())",
    "seen(F.dropout(h, 0.5).abs().sum().item())",
    "h = h / (1 + h.abs().max().item())",
    "if h.isnan().any(): h = h * 0",
    "if h.mean() * 0 + x.mean() > 0: h = m.b(h).sin()",
    "if h.mean() * 0 + x.mean() > 0: h = F.dropout(h, 0.1)",
    "if h.mean() * 0 + x.mean() < 0: seen(h.std().item())",
    "if h.mean() * 0 + x.mean() > 0: m.average.add_(1)",
    "for _ in range(int(h.mean() * 0 + x.mean() + 2)): h = m.a(h).tanh()",
    "if m.has_turned: h = h.cos()",
    "if m.has_turned: m.kept = h.detach()[0, 0]",
    "h = h * (1 + t / 8)",
    "aux = aux + h[y >= 0].square().mean()",
    "aux = aux + h[h.detach()[..., 0] * 0 + x[..., 0] > 0].square().mean()",
    "seen(torch.allclose(h, s))",
)
# How the model makes its logits `z`, and what else it returns of them as `v`.
HEADS = (
    *["z = m.head(h)"] * 4,
    "z = m.frozen(h)",
    "z = m.head(h).float() / 2",
    "z = 5 * (m.head(h) / 5).tanh()",
    "z = m.head(h).log_softmax(-1)",
    "z = torch.mul(0.5, m.head(h))",
    "z = m.head(h.flatten(0, 1)).view(*y.shape, -1)",
    "z = m.head(h); v = z.view(-1, V)",
    "z = m.head(h); v = z[:, -1]",
    "z = m.head(h); v = m.frozen(s).detach()",
    "z = m.head(h); z.mul_(0.5)",
)
# These work on `z` of any width, inside the model or outside it.
CHANGES = (
    "z = z / (1 + t)",
    "z = z.float().contiguous()",
    "z = z.to(m.a.weight)",
    "z = z - z.detach().amax(-1, keepdim=True)",
    "z = z * m.scale",
    "z = z * x[..., :1]",
    "z = z.masked_fill(torch.arange(V) == 1, -9.0)",
    "z = torch.where(y[..., None] > 5, z, -z)",
    "z = z + z.mean(1, keepdim=True)",
    "z = z.log_softmax(1)",
    "z = z.double()",
    "z, y, x = z[:, :-1], y[:, 1:], x[:, 1:]",
    "z, y, x = z[1:], y[1:], x[1:]",
    "z, y, x = z[:, 5:20], y[:, 5:20], x[:, 5:20]",
    "z, y, x = z.transpose(0, 1), y.t(), x.transpose(0, 1)",
    "z = z[:, torch.randperm(z.shape[1])]",
    "z = F.dropout(z, 0.1)",
    "z = Reverse.apply(z)",
    "z = z + 0; z[..., 0] = 0",
    "z.mul_(0.5)",
    "z = z + 0; z.register_hook(lambda g: g * 2)",
    "w = x[..., :1] + 1; z = z + w; w.zero_()",
    "seen(z[0, 0, :4].tolist())",
    "seen(z.logsumexp(-1).mean().item())",
    "with torch.no_grad(): seen(z.softmax(-1).amax(-1).mean().item())",
    "if z.isinf().any(): z = z * 0",
)
TERMS = (
    *["F.cross_entropy(z.reshape(-1, V), y.flatten())"] * 3,
    "F.cross_entropy(z.flatten(0, 1), y.flatten(), label_smoothing=0.1, reduction='sum') / 99",
    "F.cross_entropy(z.transpose(1, 2), y)",
    "F.cross_entropy(z.permute(0, 2, 1), y, reduction='none').mul(x[..., 0]).mean()",
    "F.cross_entropy(z[y >= 0], y[y >= 0])",
    "F.cross_entropy(z[x[..., 0] > 0], y[x[..., 0] > 0])",
    "F.nll_loss(z.log_softmax(2).movedim(2, 1), y, torch.linspace(1, 2, V, dtype=z.dtype))",
    "sum(F.cross_entropy(a, b) for a, b in zip(z[:3], y))",
    "sum(a.logsumexp(-1).mean() for a in z.chunk(2, 1))",
    "-z.log_softmax(-1).gather(-1, y.clamp(0)[..., None]).mean()",
    "z.logsumexp(-1).square().mean() / 9",
    "-(z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean()",
    "F.kl_div(z.log_softmax(-1), (z.detach() * 2).softmax(-1), reduction='batchmean')",
    "F.mse_loss(z[:, 1:], z[:, :-1].detach())",
    "z[:, -1].square().mean()",
    "z[..., :7].square().mean()",
    "z.square().mean()",
    "z.var(-1).mean()",
    "z.mean(1).square().mean()",
    "z.abs().mean(-1).sum() / 99",
    "Cube.apply(z).mean()",
    "checkpoint(lambda a: a.sin().mean(), z, use_reentrant=False)",
)
# What a step does with `loss_of`, which calls the model. Only the first suits `compile_step`.
ONE_PASS = "loss = loss_of(m, x, y, t); loss.backward()"
MICRO_BATCHES = "loss_of(m, x, y, t).backward(); loss = loss_of(m, x, y, t + 1); loss.backward()"
PASSES = (
    *[ONE_PASS] * 9,
    "loss = loss_of(m, x, y, t); seen(loss.item()); (loss / 2).backward()",
    "loss = loss_of(m, x, y, t) + loss_of(m, x, y, t + 1); loss.backward()",
    MICRO_BATCHES,
    "a, loss = loss_of(m, x, y, t), loss_of(m, x, y, t + 1); a.backward(); loss.backward()",
    "loss = loss_of(m, x, y, t); loss.backward(retain_graph=True); (2 * loss).backward()",
    "loss = loss_of(m, x, y, t); seen(torch.autograd.grad(loss, m.first.bias)[0].tolist())",
    "loss = loss_of(m, x, y, t); loss.backward(inputs=[m.first.weight])",
    "seen(loss_of(m, x, y, t).item()); loss = loss_of(m, x, y, t); loss.backward()",
    "loss = loss_of(m, x, y, t)\nif t != 2: loss.backward()",
    "loss = loss_of(m, x, y, t)\nwith torch.no_grad(): loss_of(m, x, y, t)\nloss.backward()",
    "again = torch.enable_grad()(lambda _: loss_of(m, x, y, t + 1).backward())\n"
    "loss = loss_of(m, x, y, t) + 0; loss.register_hook(again); loss.backward()",
)
TURNS = "0000", "0001", "0001", "00010", "00111", "0101"
"""For each step, whether its length or its branches are the other ones."""

SOURCE = """\
def forward(m, x, y, t):
    h = s = m.first(x)
    aux, z, v = 0, None, None
{body}
    return aux, z, v

def loss_of(m, x, y, t):
    aux, z, v = m(x, y, t)
{outside}
    return aux

def step(m, x, y, t):
{passes}
    return loss
"""


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0].square() * gradient


class Reverse(torch.autograd.Function):
    """Returns a view, and has a backward that is not the forward's derivative."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class Noisy(torch.autograd.Function):
    """Draws in both passes, and keeps a tensor as an attribute."""

    @staticmethod
    def forward(ctx, x):
        ctx.noise = torch.rand_like(x)
        return x * ctx.noise

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.noise * torch.rand_like(gradient)


class Double(torch.autograd.Function):
    """Writes to its input."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Parts(nn.Module):
    """All that a line may use. A case adds the forward."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.a, self.b = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norm, self.batch_norm = nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.frozen = nn.Linear(WIDTH, CLASSES, bias=False).requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(0.9))
        self.register_buffer("average", torch.zeros(WIDTH))
        self.register_buffer("table", torch.randn(8, WIDTH))
        self.generator, self.has_turned = torch.Generator().manual_seed(1), False
        self.kept = torch.zeros(WIDTH)


@dataclass(frozen=True)
class Case:
    """One training loop, and how autoremat is asked to run it."""

    body: tuple[str, ...]
    outside: tuple[str, ...] = ()
    passes: str = ONE_PASS
    entry: str = "optimize"
    budget: int | float | str = 70
    """A whole number stands for bytes, as a percentage of the plain peak."""
    exact: bool = False
    turns: str = "0000"
    other_length: int = 64
    is_early: bool = False
    """Whether the CPU is taken for an accelerator, on which stages are launched early."""
    classes: int = CLASSES
    tile: tuple[str, int] | None = None
    """A search for spans and a size. Each span that it finds is tiled, whatever that costs."""
    nests: bool = False
    """Whether the spans inside those are tiled too."""
    parks: bool = False
    """Whether most matrices are frozen, and under a budget parked."""

    @property
    def may_share_weights(self) -> bool:
        """Between pieces, whose gradients then add up in another order even under `exact`."""
        text = "\n".join((*self.body, *self.outside))
        uses = re.findall(r"m\.(a|b|up|down|norm|batch_norm|scale)\b", text)
        return len(uses) > len(set(uses)) or "for _" in text or ") + loss_of" in self.passes

    def source(self) -> str:
        lines = {"body": self.body, "outside": self.outside, "passes": [self.passes]}
        blocks = {name: textwrap.indent("\n".join(each), "    ") for name, each in lines.items()}
        return SOURCE.format(**blocks)

    def __str__(self) -> str:
        names = "entry", "budget", "exact", "turns", "other_length", "is_early", "classes"
        names += "tile", "nests", "parks"
        return f"# {', '.join(f'{n}={getattr(self, n)!r}' for n in names)}\n{self.source()}"


@dataclass(frozen=True)
class Fault:
    """How a case has failed. `kind` is one of the four at the top of this file."""

    kind: str
    detail: str


@dataclass
class Outcome:
    """What one step has given."""

    values: dict[str, torch.Tensor]
    peak: int
    allowed: int | None
    """None where the peak is not promised."""


class Refused(Exception):
    """A `BudgetError`, with the number of its step and its minimum for arguments."""


def generate(seed: int) -> Case:
    rng = random.Random(seed)
    tables = [LAYERS, *rng.choices((VIEWS, WRITES, DRAWS, DRAWS, FUNCTIONS, READS, READS), k=3)]
    has_head = rng.random() < 0.55
    count = rng.randint(1, 4) if has_head else rng.randint(4, 8)
    body, outside = [rng.choice(rng.choice(tables)) for _ in range(count)], []
    uses = rng.choices(CHANGES, k=rng.randint(0, 2))
    uses += [f"aux = aux + {term}" for term in rng.choices(TERMS, k=rng.randint(1, 2))]
    head = rng.choice(HEADS) if has_head else "z = m.b(h)"
    if "v =" in head:
        # A write to one of two outputs that share memory is refused, as the manual says.
        uses = [line for line in uses if line != "z.mul_(0.5)"]
        uses.append("aux = aux + v.square().mean()")
    if rng.random() < 0.6:
        # A model that returns a number beside its logits is taken to have computed the loss.
        has_own_term = rng.random() < 0.15
        last = "aux = aux + (h * s).mean()" if has_own_term else "h, aux = h + s * (1 + aux), 0"
        body, outside = [*body, last, head], uses
    else:
        body += ["h = h + s", head, *uses, *["z = v = None"] * (rng.random() < 0.6)]
    entry = rng.choice(("optimize", "optimize", "optimize", "within", "within", "compile_step"))
    return Case(
        body=tuple(body),
        outside=tuple(outside),
        passes=ONE_PASS if entry == "compile_step" else rng.choice(PASSES),
        entry=entry,
        budget=rng.choice([*(rng.randint(40, 100) for _ in range(4)), 0.7, "min"]),
        exact=rng.random() < (0.15 if has_head else 0.6),
        turns=rng.choice(TURNS),
        other_length=rng.choice((64, 64, 58, 80)),
        is_early=rng.random() < 0.4,
        classes=CLASSES if has_head else WIDTH,
    )


def with_tiles(seed: int) -> Case:
    """A loop that has room to spare, and tiles along one axis wherever they can be."""
    rng, case = random.Random(seed), generate(seed)
    search = rng.choice(["along_samples"] * 3 + ["along_heads", "after_products"])
    body = list(case.body)
    for _ in range(rng.randint(1, 2)):
        body.insert(rng.randrange(len(body) - 2), rng.choice(ATTENTIONS))
    tile = search, rng.choice((37, 100) if search == "after_products" else (1, 3))
    tiles = {"tile": tile, "nests": search == "along_samples" and rng.random() < 0.5}
    return dataclasses.replace(case, body=tuple(body), budget=150, exact=False, **tiles)


def run_plainly(case: Case) -> list[Outcome] | None:
    """None if plain PyTorch raises, as for a write to a tensor that it has saved."""
    try:
        return list(_train(case, None))
    except Exception:
        return None


def check(case: Case) -> Fault | None:
    """The case's first fault. A case that plain PyTorch cannot run has none."""
    expected = run_plainly(case)
    if expected is None:
        return None
    budget, refused_at = case.budget, -1
    if type(budget) is int:
        budget = max(step.peak for step in expected) * budget // 100
    while True:
        try:
            return _first_fault(case, expected, _train(case, budget))
        except Refused as refusal:
            at, minimum = refusal.args
            if at <= refused_at:
                return Fault("minimum", f"step {at} refuses {budget} too, and asks for {minimum}")
            budget, refused_at = minimum, at
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return Fault("error", f"{error!r:.300} at {frame.filename}:{frame.lineno}")


def shrink(case: Case, fault: Fault) -> tuple[Case, Fault]:
    """A simpler case with a fault of the same kind, from one pass over its lines and settings."""

    def attempt(**changes: Any) -> None:
        nonlocal case, fault
        simpler = dataclasses.replace(case, **changes)
        if simpler != case and (found := check(simpler)) and found.kind == fault.kind:
            case, fault = simpler, found

    attempt(passes=ONE_PASS)
    attempt(is_early=False)
    for name in ("outside", "body"):
        for at in reversed(range(len(getattr(case, name)))):
            lines = getattr(case, name)
            attempt(**{name: lines[:at] + lines[at + 1 :]})
    return case, fault


def _first_fault(case: Case, expected: list[Outcome], found: Iterator[Outcome]) -> Fault | None:
    overrun = None
    for at, (plain, own) in enumerate(zip(expected, found, strict=True)):
        for name in plain.values | own.values:
            exact = case.exact and not (name.endswith(".grad") and case.may_share_weights)
            if difference := _difference(plain.values.get(name), own.values.get(name), exact):
                return Fault("wrong", f"step {at}: {name} {difference}")
        if overrun is None and own.allowed is not None and own.peak > own.allowed:
            overrun = Fault("overrun", f"step {at}: {own.peak} bytes of {own.allowed}")
    return overrun


def _difference(plain: torch.Tensor | None, own: torch.Tensor | None, exact: bool) -> str | None:
    if plain is None or own is None or (plain.shape, plain.dtype) != (own.shape, own.dtype):
        return "is missing, or has another shape or type"
    plain, own = plain.double().nan_to_num(), own.double().nan_to_num()
    error, size = (plain - own).abs().max().item(), plain.abs().max().item()
    # A gradient that is zero on paper is all rounding, hence the absolute term.
    allowed = 0 if exact else ROUNDING * size + 2e-6
    return f"differs by {error:.3g} in {size:.3g}" if error > allowed else None


def _train(case: Case, budget: int | float | str | None) -> Iterator[Outcome]:
    """Without a budget, in plain PyTorch."""
    read: list[Any] = []
    names = {"F": nn.functional, "V": case.classes, "seen": read.append}
    names |= {"torch": torch, "checkpoint": checkpoint}
    names |= {function.__name__: function for function in (Cube, Reverse, Noisy, Double)}
    exec(compile(case.source(), "<case>", "exec"), names)
    torch.manual_seed(0)
    model = type("Model", (Parts,), {"forward": names["forward"]})()
    for layer in (model.a, model.b, model.up, model.down, model.head) if case.parks else ():
        layer.weight.requires_grad_(False)
    if case.parks and budget is not None:
        autoremat.park(model, "cpu")
    step, planned = _entered(case, budget, model, names)
    for t, turn in enumerate(case.turns):
        model.has_turned = turn == "1"
        x, y = _batch(case, t, model.has_turned)
        gc.collect()  # Or freeing an earlier step's garbage would hide some of this one's peak.
        with (
            warnings.catch_warnings(record=True) as caught,
            _launching(case.is_early),
            _tiling(case),
        ):
            warnings.simplefilter("always")
            try:
                peak = meter.peak(lambda: read.append(step(x, y, t).item()))  # noqa: B023
            except autoremat.BudgetError as error:
                raise Refused(t, error.minimum) from None
        has_warned = any(issubclass(each.category, autoremat.BudgetWarning) for each in caught)
        allowed = None if budget is None or has_warned else _allowed(case, budget, planned, t)
        if allowed is not None and (case.entry, case.passes) == ("optimize", MICRO_BATCHES):
            # Those are two steps, and the second's budget does not count the first's gradients.
            allowed += sum(p.nbytes for p in model.parameters() if p.grad is not None)
        if allowed is not None and case.entry == "optimize" and case.outside:
            allowed += NOT_FROM_OUTPUTS
        yield Outcome(_values(model, read), peak, allowed)
        read.clear()
        model.zero_grad()
        with torch.no_grad():  # An update that does not pass rounding on to the next step.
            for parameter in (p for p in model.parameters() if p.requires_grad):
                parameter.mul_(0.97)


def _entered(case: Case, budget: Any, model: nn.Module, names: dict[str, Any]) -> tuple[Any, Any]:
    """A function that runs one step, and what `autoremat.report` takes."""

    def step(*args: Any) -> torch.Tensor:
        return names["step"](model, *args)

    options = {"exact": case.exact, "time_limit": 0.1}
    if budget is None:
        return step, None
    if case.entry == "optimize":
        return step, autoremat.optimize(model, budget, **options)
    if case.entry == "within":
        planned = autoremat.within(budget, **options)(step)
    else:
        planned = autoremat.compile_step(model, budget, loss_fn=names["loss_of"], **options)
    return planned, planned


def _allowed(case: Case, budget: Any, planned: Any, t: int) -> int | None:
    """A share and "min" have a size only once a step has been planned, and only for what it saw."""
    if "no_grad" in case.passes and case.entry == "optimize" and case.outside:
        # What is computed from outputs that need no gradient is no part of the step.
        return None
    if type(budget) is int:
        return budget
    is_seen = case.passes == ONE_PASS and not (case.entry == "optimize" and case.outside)
    is_settled = t > 1 and len(set(case.turns[: t + 1])) == 1
    return autoremat.report(planned).budget if is_seen and is_settled else None


def _tiling(case: Case) -> contextlib.AbstractContextManager[Any]:
    def pick(candidates: Any, _: object) -> tuple[Tile, ...]:
        search, size = case.tile
        spans = getattr(seeds, search)(candidates.variants._finder, set())
        inside = {"[heads]": 1, f"[{4 * WIDTH}]": 37, f"[{CLASSES}]": 100} if case.nests else {}
        tiles = dict.fromkeys(Tile(span.name, size) for span in spans)
        return (*tiles, *(Tile(f"samples/{name}", rows) for name, rows in inside.items()))

    return mock.patch.object(choices, "pick", pick) if case.tile else contextlib.nullcontext()


def _launching(is_early: bool) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(Device, "runs_apart", True) if is_early else contextlib.nullcontext()


def _batch(case: Case, t: int, has_turned: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The sign of its mean decides the branches."""
    generator = torch.Generator().manual_seed(t)
    shape = BATCH, case.other_length if has_turned else 64
    x = torch.randn(*shape, WIDTH, generator=generator) + (0.3 if has_turned else -0.3)
    y = torch.randint(case.classes, shape, generator=generator)
    y[:, 2::5] = -100
    return x, y


def _values(model: Parts, read: list[Any]) -> dict[str, torch.Tensor]:
    values = {f"read {n}": torch.tensor(x, dtype=torch.float64) for n, x in enumerate(read)}
    values |= {f"{n}.grad": p.grad for n, p in model.named_parameters() if p.grad is not None}
    values |= {name: tensor.clone() for name, tensor in model.named_buffers()}
    states = {"generator": torch.get_rng_state(), "own generator": model.generator.get_state()}
    return values | states | {"kept": model.kept.clone()}
