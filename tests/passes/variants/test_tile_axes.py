"""Real models in tiles along heads and samples, at awkward sizes, beside plain PyTorch."""

import copy
import functools

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import autoremat
from autoremat.devices import attention
from autoremat.passes.variants.changes import Tile
from autoremat.passes.variants.fuse import costs
from autoremat.passes.variants.tile import loops, seeds
from autoremat.planning import choices

import meter
from helpers import QUICK, assert_same, outcome, peak

HEADS, SAMPLES = (seeds.along_heads, 1), (seeds.along_samples, 2)
CLOSE = {"rtol": 1e-5, "atol": 1e-6}
"""Norms and losses of transformers work in fp32, whatever the model's type."""


@pytest.fixture
def force(monkeypatch):
    """Tiles each span that some searches find, and stashes every mask."""

    def tile(*searches, inside={}):  # noqa: B006
        def pick(candidates, _):
            finder = candidates.variants._finder
            found = (Tile(s.name, size) for find, size in searches for s in find(finder, set()))
            found = [*dict.fromkeys(found)]
            found += [Tile(f"{t.span}/{name}", n) for t in found for name, n in inside.items()]
            return (*found, *candidates.stashes(), *candidates.fusions())

        monkeypatch.setattr(choices, "pick", pick)

    return tile


def text(length=13, rows=5, padded=False):
    ids = torch.randint(64, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = {"attention_mask": (torch.arange(length) < 9 + torch.arange(rows)[:, None]).long()}
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)} | (
        mask if padded else {}
    )


def decoder(config=hf.LlamaConfig, lora=None, **settings):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    model = hf.AutoModelForCausalLM.from_config(config(**sizes | heads | tokens | settings))
    if lora is None:
        return model
    adapters = {"target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=lora, **adapters))


ENCODER = {
    "hidden_size": 24,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
}
IMAGES = ENCODER | {"image_size": 32, "patch_size": 8}


def images():
    return {"pixel_values": torch.randn(5, 3, 32, 32, dtype=torch.float64)}


def clip():
    words = ENCODER | {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.CLIPConfig(text_config=words, vision_config=IMAGES, projection_dim=8)
    return hf.CLIPModel(config), images() | {
        "input_ids": text(40)["input_ids"],
        "return_loss": True,
    }


def gpt2():
    sizes = {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 4, "attn_pdrop": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, use_cache=False)), text()


MODELS = {
    "padding": lambda: (decoder(), text(padded=True)),
    "adapters with dropout": lambda: (decoder(lora=0.2), text()),
    "norms of heads": lambda: (decoder(hf.Qwen3Config), text()),
    "one key and a window": lambda: (
        decoder(hf.Gemma3TextConfig, sliding_window=4, num_key_value_heads=1),
        text(),
    ),
    "one projection": gpt2,
    "one projection with fewer keys": lambda: (decoder(hf.Phi3Config, head_dim=4), text()),
    "images": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(**IMAGES, num_labels=5)),
        images() | {"labels": torch.arange(5)},
    ),
    "a contrastive loss": clip,
}


def step_on(inputs, scale=3):
    def step(model):
        loss = model(**inputs)["loss"]
        (loss * scale).backward()
        return loss.detach()

    return step


def check(model, *steps, **tolerance):
    """Returns the names of the operators that run whole, with "tiles" for each loop."""
    plain = copy.deepcopy(model.double().train())
    autoremat.optimize(model, "1GiB", time_limit=0.1, outputs=["loss"])
    for step in steps:
        assert_same(outcome(model, step), outcome(plain, step), **tolerance or CLOSE)
    report = autoremat.report(model)
    assert peak(model, steps[-1]) <= report.predicted_peak
    return [op.name for op in report._problem.ops]


def is_whole(ops, part):
    return any(part in name for name in ops)


@pytest.mark.parametrize("axis", [HEADS, SAMPLES], ids=["heads", "samples"])
@pytest.mark.parametrize("name", MODELS)
def test_attention_is_never_whole_and_gradients_are_the_same(name, axis, force):
    force(axis)
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    ops = check(model, step_on(inputs))
    assert "tiles" in ops and not is_whole(ops, "attention")


def test_heads_work_with_rows_and_take_one_loop_each_way(force):
    force(HEADS, (seeds.after_products, 7), (seeds.around_casts, 9))
    ops = check(decoder(intermediate_size=96), step_on(text()))
    assert not is_whole(ops, "attention") and not is_whole(ops, "silu")
    force(HEADS)
    assert check(decoder(), step_on(text())).count("tiles") == 2


def test_attention_that_is_too_large_for_its_kernel_still_has_every_group_apart(force, monkeypatch):
    monkeypatch.setattr(attention, "MOST_ELEMENTS", 13 * 8 * 4)
    force(HEADS)
    model = decoder(num_attention_heads=16, num_key_value_heads=8)
    ops = check(model, step_on(text(rows=1)))
    assert ops.count("tiles") == 2 and not is_whole(ops, "attention")
    assert "[heads] in 8 tiles" in str(autoremat.report(model))


@pytest.mark.parametrize("axis", [HEADS, SAMPLES], ids=["heads", "samples"])
def test_tiles_serve_every_size(axis, force, monkeypatch):
    monkeypatch.setattr(choices, "_splits_much", lambda _: False)  # Though there is room.
    force(axis, inside={"[64]": 5, "[heads]": 1})
    sizes = (13, 5), (9, 4), (16, 3)
    assert "tiles" in check(decoder(), *(step_on(text(*size)) for size in sizes))


@pytest.mark.parametrize("axis", [HEADS, SAMPLES], ids=["heads", "samples"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 0.3), (torch.float16, 1024.0)])
def test_16_bits_are_within_twice_eagers_distance_from_float64(dtype, scale, axis, force):
    def gradients(model):
        step_on(text(padded=True), scale)(model)
        return torch.cat([p.grad.flatten().double() for p in model.parameters()])

    force(axis)
    torch.manual_seed(0)
    model = decoder().to(dtype)
    truth, plain = gradients(copy.deepcopy(model).double()), gradients(copy.deepcopy(model))
    ours = gradients(autoremat.optimize(model, "1GiB", time_limit=0.1))
    assert " tiles" in str(autoremat.report(model))
    assert (ours - truth).norm() <= 2 * (plain - truth).norm()


@pytest.mark.parametrize(
    ("axis", "inside"),
    [
        (SAMPLES, {"[64]": 5, "[96]": 7, "[heads]": 1}),
        (SAMPLES, {"[heads]": 3, "[heads]/casts": 4}),
        ((seeds.along_heads, 3), {"casts": 4}),
    ],
    ids=["rows and heads in samples", "rows in heads in samples", "rows in heads"],
)
def test_spans_nest(axis, inside, force, monkeypatch):
    def gradients(model):
        torch.manual_seed(1)
        step_on(text(padded=True), 0.3)(model)
        return torch.cat([p.grad.flatten().double() for p in model.parameters() if p.requires_grad])

    def run(loop, inputs, tiles, empty, plainly=loops.Loop.run):
        depths.append(depths[-1] + 1)
        deepest.append(depths[-1] * (empty is not loops.on_meta))
        made = plainly(loop, inputs, tiles, empty)
        depths.pop()
        return made

    depths, deepest = [0], []
    monkeypatch.setattr(loops.Loop, "run", run)
    force(axis, inside=inside)
    torch.manual_seed(0)
    model = decoder(hf.Qwen3Config, 0.2, intermediate_size=96, attention_bias=True).bfloat16()
    truth, plain = gradients(copy.deepcopy(model).double()), gradients(copy.deepcopy(model))
    ours = gradients(autoremat.optimize(model, "1GiB", time_limit=0.1, outputs=["loss"]))
    assert max(deepest) == 2 + any("/" in name for name in inside)
    assert (ours - truth).norm() <= 2 * (plain - truth).norm()
    assert peak(model, step_on(text(padded=True))) <= autoremat.report(model).predicted_peak


@pytest.mark.parametrize("name", ["padding", "one projection", "images", "a contrastive loss"])
def test_rows_and_heads_in_samples_give_the_same_gradients(name, force):
    force(SAMPLES, inside={"[64]": 5, "[48]": 7, "[128]": 9, "[heads]": 1})
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    check(model, step_on(inputs))
    assert "in tiles inside" in str(autoremat.report(model))


@pytest.mark.parametrize("padded", [False, True])
def test_a_mask_is_made_for_a_few_queries_at_a_time(padded, force):
    force((seeds.along_queries, 32))
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    model, inputs = decoder(hf.Gemma3TextConfig, sliding_window=9, **heads), text(75, 2, padded)
    ops = check(model, step_on(inputs), *(step_on(text(n, 2, padded)) for n in (70, 81)))
    assert not is_whole(ops, "attention") and not is_whole(ops, "where")
    assert not is_whole(ops, "bitwise_and")


def test_gradients_that_go_to_one_sum_are_never_whole(force):
    force((seeds.around_sums, 7))
    torch.manual_seed(0)
    model = decoder(lora=0.2)
    model.enable_input_require_grads()
    assert "tiles" in check(model, step_on(text()))


def experts(config=hf.Qwen3MoeConfig, **settings):
    sizes = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
    return decoder(config, **sizes | settings)


def distance(model, inputs, truth):
    """Of its gradients from those of `truth`, which has had its step."""
    step_on(inputs)(model)
    pairs = zip(model.parameters(), truth.parameters(), strict=True)
    return torch.cat([(p.grad - true.grad).flatten() for p, true in pairs]).norm()


@pytest.mark.parametrize(
    ("settings", "chunk_bytes"),
    [
        ({}, 1 << 28),
        ({}, 5000),
        ({"num_experts_per_tok": 1}, 1 << 28),
        ({"output_router_logits": True}, 1 << 28),
        ({"config": hf.MixtralConfig, "num_local_experts": 5, "dtype": "bfloat16"}, 5000),
    ],
    ids=["whole", "chunks", "one each", "balance loss", "wider weights"],
)
def test_the_experts_rows_are_never_whole(settings, chunk_bytes, force, monkeypatch):
    monkeypatch.setattr(hf.integrations.moe._weighted_sum, "__defaults__", (chunk_bytes,))
    force((seeds.along_experts, 23))
    torch.manual_seed(0)
    model = experts(**settings)
    model.set_experts_implementation("grouped_mm")
    plain, truth = copy.deepcopy(model), copy.deepcopy(model).double()
    truth.set_experts_implementation("eager")
    step_on(text())(truth)
    autoremat.optimize(model, "1GiB", time_limit=0.1)
    assert distance(model, text(), truth) <= 2 * distance(plain, text(), truth)
    problem = autoremat.report(model)._problem
    assert not is_whole([op.name for op in problem.ops], "grouped_mm")
    assert [op.name for op in problem.ops].count("tiles") == 2
    assert not is_whole([op.name for op in problem.ops], "index_copy_")


def by_positions(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order))
    return rows[inverse]


UNSORTS = {
    "a copy": lambda rows, order: torch.empty_like(rows).index_copy_(0, order, rows),
    "positions": by_positions,
    "a second sort": lambda rows, order: rows[order.argsort()],
    "no inverse": lambda rows, order: rows[order.argsort(descending=True)],
}


class Routed(nn.Module):
    def __init__(self, unsort):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.router, self.unsort = nn.Linear(16, 16), nn.Linear(16, 4), unsort
        self.weight, self.bias = (
            nn.Parameter(torch.randn(4, *shape)) for shape in ((16, 16), (16,))
        )

    def forward(self, x):
        x = self.first(x)
        shares, picked = self.router(x).softmax(-1).topk(2)
        expert, order = picked.flatten().sort()
        ends = (expert[:, None] <= torch.arange(4)).sum(0).int()
        y = functional.grouped_mm(x[order // 2], self.weight, offs=ends) + self.bias[expert]
        y = self.unsort(y.tanh() * shares.flatten()[order, None], order)
        return {"loss": (y.view(-1, 2, 16).sum(1) * x).square().mean()}


def test_a_tokens_only_row_may_be_broadcast(force):
    class One(Routed):
        def forward(self, x):
            expert, order = self.router(x).argmax(1).sort()
            ends = (expert[:, None] <= torch.arange(4)).sum(0).int()
            y = self.unsort(functional.grouped_mm(x[order], self.weight, offs=ends), order)
            return {"loss": (y[:, None] * x[:, None].expand(-1, 3, -1)).sum(1).square().mean()}

    force((seeds.along_experts, 11))
    model, plain, step = (
        One(UNSORTS["a copy"]),
        One(UNSORTS["a copy"]),
        step_on({"x": torch.randn(30, 16)}),
    )
    autoremat.optimize(model, "1GiB", time_limit=0.1)
    assert_same(outcome(model, step), outcome(plain, step), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", UNSORTS)
def test_each_way_to_undo_the_sort_at_changing_sizes(name, force):
    force((seeds.along_experts, 11))
    model, plain = Routed(UNSORTS[name]), Routed(UNSORTS[name])
    autoremat.optimize(model, "1GiB", time_limit=0.1)
    for count in (30, 23, 27):
        step = step_on({"x": torch.randn(count, 16)})
        assert_same(outcome(model, step), outcome(plain, step), rtol=1e-4, atol=1e-5)
    labels = autoremat.report(model)._ledger.record.labels
    assert any(label and label.shape == (54, 16) for label in labels) == (name == "no inverse")


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.002, 0.002)


class Net(nn.Module):
    def __init__(self, between=lambda m, h: h, loss=lambda m, z, y: functional.cross_entropy(z, y)):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
        self.norm, self.between, self.loss = nn.BatchNorm1d(8), between, loss

    def forward(self, x, y):
        for number, layer in enumerate(self.layers):
            x = layer(x).tanh()
            x = self.between(self, x) if number == 1 else x
        return {"loss": self.loss(self, x.mean(1), y)}


@functools.cache
def rows(count=7, length=8):
    x = torch.randn(count, length, 16, generator=torch.Generator().manual_seed(0))
    return {"x": x.double(), "y": torch.arange(count) % 16}


@pytest.mark.parametrize(
    ("net", "loops"),
    [
        ({}, 1),
        ({"loss": lambda m, z, y: functional.cross_entropy(z, y, z.new_ones(16).cumsum(0))}, 1),
        ({"between": lambda m, h: torch.native_dropout(h, 0.3, True)[0]}, 1),
        ({"between": lambda m, h: h + m.layers[0](h)}, 1),
        ({"between": lambda m, h: Clipped.apply(h)}, 2),
        ({"loss": lambda m, z, y: functional.cross_entropy(z, y).square()}, 2),
        ({"loss": lambda m, z, y: functional.cross_entropy(z @ z.T, y)}, 3),
    ],
    ids=["mean", "weights", "dropout", "shared", "not linear", "squared", "mixing"],
)
def test_samples_run_once_unless_their_backward_has_to_wait(net, loops, force):
    force(SAMPLES)
    ops = check(Net(**net), step_on(rows()), step_on(rows(), -40), rtol=1e-9, atol=1e-12)
    assert ops.count("tiles") == loops


@pytest.mark.parametrize("is_weighted", [False, True])
def test_labels_in_8_bits_are_not_taken_for_ignored_ones(is_weighted, force):
    class Wide(Net):
        def forward(self, x, y):
            z = self.head(self.layers[0](x).tanh().mean(1))
            weight = z.new_ones(256).cumsum(0) if is_weighted else None
            return {"loss": functional.cross_entropy(z, (y + 154).byte(), weight)}

    force(SAMPLES)
    model = Wide()
    model.head = nn.Linear(16, 256)
    assert check(model, step_on(rows()), rtol=1e-9, atol=1e-12).count("tiles") == 1


@pytest.mark.cuda
@pytest.mark.parametrize("budget", ["100MiB", "200MiB"])
def test_a_long_window_on_a_gpu_at_changing_lengths(budget):
    sizes = {"hidden_size": 256, "head_dim": 64, "num_attention_heads": 4, "sliding_window": 16}
    model = decoder(hf.MistralConfig, **sizes).bfloat16().cuda()
    autoremat.optimize(model, budget, time_limit=QUICK)
    for length in (8192, 8448, 8704):
        step = step_on({name: ids.cuda() for name, ids in text(length, 1).items()})
        assert peak(model, step) <= autoremat.report(model).budget
    assert autoremat.report(model).captures == 2 and "masks" in str(autoremat.report(model))


def test_batch_norm_sees_the_whole_batch(force):
    force(SAMPLES)
    ops = check(Net(lambda m, h: m.norm(h)), step_on(rows()), rtol=1e-9, atol=1e-12)
    assert "tiles" in ops and "native_batch_norm" in ops


def test_a_second_backward_is_scaled_by_its_own_gradient(force):
    def step(model):
        loss = model(**rows())["loss"]
        (2 * loss).backward(retain_graph=True)
        (-5 * loss).backward()
        return loss.detach()

    force(SAMPLES)
    check(Net(), step, rtol=1e-9, atol=1e-12)


def test_a_backward_from_another_output_after_the_expected_one_has_run_ahead(force):
    class Both(Net):
        def forward(self, x, y):
            h = self.layers[1](self.layers[0](x).tanh())
            right = (h.argmax(-1) == y[:, None]).sum()
            return {"loss": h.square().mean() * right, "other": h.roll(1, 0).sin().mul(h).sum(0)}

    def step(model):
        found = model(**rows())
        found["other"].sum().backward()
        return found["loss"].detach()

    force(SAMPLES)
    model, plain = autoremat.optimize(Both().double(), "1GiB", time_limit=0.1), Both().double()
    assert_same(outcome(model, step), outcome(plain, step), rtol=1e-9, atol=1e-12)


def test_a_loop_that_makes_a_choice_is_never_run_again(force):
    force(SAMPLES)
    model = Net(lambda m, h: h * h.topk(12).values.mean(-1, keepdim=True))
    check(model, step_on(rows()), rtol=1e-9, atol=1e-12)
    loops = [op for op in autoremat.report(model)._problem.ops if op.name == "tiles"]
    assert loops and not loops[0].recomputable


def test_the_planner_splits_samples_below_what_recomputation_reaches():
    model, step = Net().double(), step_on(rows(64, 64))
    plain = copy.deepcopy(model)
    budget = peak(plain, step) // 8
    autoremat.optimize(model, budget, time_limit=QUICK)
    assert peak(model, step) <= budget
    assert_same(outcome(model, step), outcome(plain, step))
    assert meter.read(lambda: step(model)).flops <= 1.01 * meter.read(lambda: step(plain)).flops
    with pytest.raises(autoremat.BudgetError):
        step(autoremat.optimize(plain, budget, exact=True, time_limit=QUICK))


@pytest.mark.parametrize("axis", [HEADS, SAMPLES], ids=["heads", "samples"])
def test_fused_operators_and_wide_adapters_run_inside_the_tiles(axis, force, monkeypatch):
    def gradients(model):
        with torch.autocast("cpu", enabled=model.dtype is torch.bfloat16):
            loss = model(**text(), position_ids=torch.arange(13)[None] % 7).loss
        loss.backward()
        return torch.cat([p.grad.flatten().double() for p in model.parameters() if p.requires_grad])

    monkeypatch.setattr(costs, "has_kernels", lambda _: True)
    force(axis, (seeds.around_casts, 9))
    torch.manual_seed(0)
    model = decoder(lora=0.0).bfloat16()
    for weight in (p for p in model.parameters() if p.requires_grad):
        weight.data = weight.data.float()
    truth, plain = gradients(copy.deepcopy(model).double()), gradients(copy.deepcopy(model))
    ours = gradients(autoremat.optimize(model, "1GiB", time_limit=0.1))
    report = autoremat.report(model)
    assert {"adapters", "rotary"} <= {*report._variant}
    assert not is_whole([op.name for op in report._problem.ops], "attention")
    assert (ours - truth).norm() <= 2 * (plain - truth).norm()
