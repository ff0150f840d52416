"""A graph has to earn its place: it is audited, and given up if it keeps being traced."""

import contextlib
import functools

import pytest
import torch
from capture_kit import Tracing
from torch import nn

import autoremat
from autoremat.passes.capture.captures import Captures
from autoremat.values.errors import CaptureError

import models
from helpers import assert_same, outcome, train_step, twins

pytestmark = pytest.mark.filterwarnings("ignore:autoremat (cannot|has to) trace")


def out_of_sight(value):
    """A list, and a getter of its item that no guard can look into."""
    box = [value]
    return box, functools.partial(box.__getitem__, 0).__call__


def captures_until_refused(tracing, batches):
    with pytest.raises(CaptureError, match="too often"):
        for batch in batches:
            tracing(*batch)
    return tracing.captures


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        (lambda x, value: x * value, 1.0, 2.0),
        (lambda x, value: x * torch.tensor(value), 1.0, 2.0),
        (lambda x, value: x * value, torch.ones(32), torch.zeros(32)),
        (lambda x, value: x.sin() if value else x.cos(), True, False),
        (lambda x, value: x + x[value], 0, 1),
        (lambda x, value: [x.sin(), x.cos()][value], 0, 1),
        (lambda x, value: x + (x.detach() if value else x), True, False),
    ],
)
def test_the_audit_finds_what_the_guards_miss(body, old, new):
    box, get = out_of_sight(old)
    tracing = Tracing(models.Wrapped(lambda m, x: body(x, get())))
    for _ in range(3):
        tracing(*models.rows())
    box[0] = new
    with pytest.raises(CaptureError, match="different graph when traced again"):
        tracing(*models.rows())


def test_the_audit_covers_returned_numbers():
    class Reporting(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum(), "epoch": get()}

    (box, get), tracing = out_of_sight(1), Tracing(Reporting(16, 2))
    tracing(*models.rows())
    box[0] = 2
    with pytest.raises(CaptureError, match="values that it returns"):
        tracing(*models.rows())


def test_a_symbolic_graph_is_audited_at_its_first_other_size():
    def body(model, x):
        return x * (2.0 if x.shape[0].__class__.__name__ == "int" and x.shape[0] > 11 else 1.0)

    tracing = Tracing(models.Wrapped(body))
    for count in (10, 11, 11):
        tracing(*models.rows(count))
    with pytest.raises(CaptureError, match="different graph"):
        tracing(*models.rows(12))


def test_audits_grow_rare_and_are_not_counted_as_captures(monkeypatch):
    audited, audit = [], Captures._audit
    monkeypatch.setattr(Captures, "_audit", lambda *args: audited.append(use) or audit(*args))
    model, _ = twins(nn.Linear(16, 2), "1MB")
    for use in range(1, 20):  # noqa: B007
        train_step(model, models.rows())
    assert (audited, autoremat.report(model).captures) == ([2, 4, 8, 16], 1)


def test_an_audit_runs_no_operator_and_shows_none_to_a_profiler():
    tracing, inputs = Tracing(nn.Linear(16, 2)), models.rows()
    tracing(*inputs)
    with torch.profiler.profile() as profile:
        tracing(*inputs)
        torch.sin(inputs[0])
    assert [event.name for event in profile.events() if "aten" in event.name] == ["aten::sin"]


def test_a_failed_audit_warns_and_training_goes_on_right():
    box, get = out_of_sight(1.0)
    model, plain = twins(models.Wrapped(lambda m, x: x * get()), "1MB")
    step = functools.partial(train_step, inputs=models.rows())
    for box[0] in (1.0, 2.0, 3.0):
        warns = pytest.warns(UserWarning, match="different graph")
        with warns if box[0] == 2 else contextlib.nullcontext():
            ours = outcome(model, step)
        assert_same(ours, outcome(plain, step))


@torch.library.custom_op("autoremat_tests::varlen", mutates_args=())
def varlen(x: torch.Tensor, bounds: torch.Tensor, longest: int) -> torch.Tensor:
    """Takes what `flash_attn_varlen_func` takes, and averages over each sequence."""
    parts = x.tensor_split(bounds[1:-1].tolist())
    return torch.cat([part.mean(0).expand_as(part) for part in parts])


def remember_bounds(ctx, inputs, output):
    ctx.save_for_backward(inputs[1])
    ctx.longest = inputs[2]


varlen.register_fake(lambda x, bounds, longest: torch.empty_like(x))
varlen.register_autograd(
    lambda ctx, grad: (varlen(grad, *ctx.saved_tensors, ctx.longest), None, None),
    setup_context=remember_bounds,
)


class Unpadded(nn.Sequential):
    """Takes the padding out around each attention, as `flash_attention_2` does."""

    def forward(self, x, mask):
        lengths, kept, x = mask.sum(1), mask.flatten().nonzero().flatten(), x.flatten(0, 1)
        bounds, longest = nn.functional.pad(lengths.cumsum(0), (1, 0)), lengths.max().item()
        for layer in self:
            x = layer(x.index_add(0, kept, varlen(x[kept], bounds, longest))).tanh()
        return x.square().mean()


def unpadded_batches():
    lengths = ([[20], [5 + i], [22 + i]] for i in range(5))
    return [(torch.randn(3, 32, 8), torch.arange(32) < torch.tensor(n)) for n in lengths]


def test_lengths_read_from_each_batch_end_capturing():
    assert captures_until_refused(Tracing(Unpadded(nn.Linear(8, 8))), unpadded_batches()) == 2


def test_varlen_attention_is_not_traced_for_each_batch():
    (model, plain), captures = twins(Unpadded(nn.Linear(8, 8), nn.Linear(8, 8)), "1MB"), []
    for batch in unpadded_batches():
        assert_same(*(outcome(m, lambda m, x=batch: train_step(m, x)) for m in (model, plain)))
        captures.append(autoremat.report(model).captures)
    assert captures[-1] == captures[2]


def test_shapes_that_symbols_cannot_follow_end_capturing():
    tracing = Tracing(models.Wrapped(lambda m, x: x / len(x)))
    assert captures_until_refused(tracing, map(models.rows, range(10, 20))) == 4


@pytest.mark.parametrize(("period", "captures"), [(1, 8), (4, 9)])
def test_state_that_changes_every_few_steps_ends_capturing(period, captures, monkeypatch):
    monkeypatch.setattr(Captures, "_is_audit_due", lambda *_: False)
    model = models.Wrapped(lambda m, x: x * m.scale)

    def batches():
        for step in range(100):
            model.scale = step // period
            yield models.rows()

    assert captures_until_refused(Tracing(model), batches()) == captures


def test_state_that_changes_once_an_epoch_keeps_its_graphs(monkeypatch):
    monkeypatch.setattr(Captures, "_is_audit_due", lambda *_: False)
    model = models.Wrapped(lambda m, x: x * m.scale)
    tracing = Tracing(model)
    for step in range(3000):
        model.scale = step // 300
        tracing(*models.rows())
    assert tracing.captures == 10


def test_graph_attention_on_changing_graphs_ends_capturing():
    layers = pytest.importorskip("torch_geometric.nn")
    graphs = [(torch.randn(n, 4), torch.randint(n, (2, 8 * n))) for n in (40, 52, 31, 64)]
    assert captures_until_refused(Tracing(layers.GAT(4, 4, num_layers=1)), graphs) == 2


def test_a_vision_language_model_whose_images_change_ends_capturing():
    hf = pytest.importorskip("transformers")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope}
    config = hf.Qwen2VLConfig(
        text_config={"use_cache": False, "bos_token_id": None, "eos_token_id": None, **text},
        vision_config={
            "depth": 1,
            "embed_dim": 32,
            "hidden_size": 32,
            "num_heads": 2,
            "patch_size": 4,
        },
        image_token_id=61,
        vision_start_token_id=62,
        vision_end_token_id=63,
    )
    tracing = Tracing(hf.Qwen2VLForConditionalGeneration(config))
    with pytest.raises(CaptureError, match="too often"):
        for height in (4, 6, 8):
            ids = torch.tensor([[62, *[61] * height, 63, 1, 2, 3]])
            tracing(
                input_ids=ids,
                labels=ids,
                mm_token_type_ids=(ids == 61).int(),
                pixel_values=torch.randn(height * 4, 96),
                image_grid_thw=torch.tensor([[1, height, 4]]),
            )
    assert tracing.captures == 2
