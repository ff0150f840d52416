"""Steps that are more than one traceable forward stay within one budget, from the first on."""

import warnings

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import autoremat

from helpers import assert_same
from whole_steps import block, fits, run

pytestmark = [
    pytest.mark.filterwarnings("ignore:autoremat (cannot|has to) trace"),
]


def two_views():
    pool = nn.AdaptiveAvgPool2d((1, None)), nn.Flatten()
    model = nn.Sequential(*(block() for _ in range(8)), *pool)
    views, partner = torch.randn(3, 2, 32, 64, 32), torch.arange(64).roll(32)

    def loss(step):
        z = functional.normalize(torch.cat([model(view) for view in views[step]]))
        return functional.cross_entropy((z @ z.T / 0.1).fill_diagonal_(-torch.inf), partner)

    return model, loss


def test_two_views_through_one_encoder():
    assert not fits(two_views, 0.3).opaque


def test_a_shared_budget_that_cannot_be_met_warns_and_finishes():
    """One call fits, so this program ran when each call had the budget to itself."""
    example = torch.randn(32, 64, 32)
    model = autoremat.optimize(two_views()[0], "min", example_inputs=example, exact=True)
    with pytest.warns(autoremat.BudgetWarning, match=r"peaked at .* above its budget") as caught:
        _, ours, _ = run(two_views, 3, autoremat.report(model).budget, exact=True)
    assert len(caught) == 3
    assert_same(ours, run(two_views, 3)[1])


def test_a_forward_that_is_never_differentiated_does_not_send_steps_to_the_tape():
    def make():
        model, x = nn.Sequential(*(block() for _ in range(4))), torch.randn(512, 32)
        return model, lambda _: [float(model(x).detach().sum()), model(x).square().mean()][1]

    assert not fits(make, 0.8).opaque


def test_a_gradient_penalty():
    def make():
        model = nn.Sequential(*(block() for _ in range(8)), nn.Linear(32, 1))
        batches = torch.randn(3, 2048, 32)

        def loss(step):
            x = batches[step].detach().requires_grad_()
            score = model(x)
            [slope] = torch.autograd.grad(score.sum(), x, create_graph=True)
            return score.mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

        return model, loss

    fits(make, 0.6)


def test_detr():
    def make():
        stages = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
        config = hf.DetrConfig(
            backbone_config=hf.ResNetConfig(out_features=["stage2"], layer_type="basic", **stages),
            d_model=32, encoder_ffn_dim=128, decoder_ffn_dim=128, num_queries=16, num_labels=3,
            encoder_attention_heads=2, decoder_attention_heads=2,
            encoder_layers=6, decoder_layers=1,
        )  # fmt: skip
        model, images = hf.DetrForObjectDetection(config).train(), torch.randn(3, 4, 3, 128, 128)
        labels = [
            {"class_labels": torch.randint(3, (n,)), "boxes": 0.2 + 0.3 * torch.rand(n, 4)}
            for n in (2, 1, 3, 2)
        ]
        return model, lambda step: model(pixel_values=images[step], labels=labels).loss

    pytest.importorskip("scipy")
    fits(make, 0.5)


def test_graphs_of_changing_sizes_take_few_captures_and_solves():
    geometric = pytest.importorskip("torch_geometric.nn")
    sizes = 400, 520, 310, 640, 450, 700, 380, 760, 560, 820, 340, 610

    def make():
        model = geometric.GAT(16, 32, num_layers=6, out_channels=4, heads=4)
        graphs = [
            (torch.randn(n, 16), torch.randint(n, (2, 8 * n + extra)), torch.randint(4, (n,)))
            for extra, n in enumerate(sizes)
        ]
        return model, lambda at: functional.cross_entropy(model(*graphs[at][:2]), graphs[at][2])

    report = fits(make, 0.5, steps=12)
    assert report.solves <= 4 and report.captures <= 12


def test_a_vision_language_model_whose_images_change():
    image, start, end = 61, 62, 63

    def batch(grids):
        marks = [n for h, w in grids for n in (start, *[image] * (h * w // 4), end)]
        ids = torch.tensor([marks + torch.randint(60, (48,)).tolist()])
        return {
            "input_ids": ids,
            "labels": ids.masked_fill(ids >= image, -100),
            "mm_token_type_ids": (ids == image).int(),
            "pixel_values": torch.randn(sum(h * w for h, w in grids), 96),
            "image_grid_thw": torch.tensor([(1, h, w) for h, w in grids]),
        }

    def make():
        text = dict(  # noqa: C408
            vocab_size=64, hidden_size=32, intermediate_size=128, num_hidden_layers=3,
            num_attention_heads=2, num_key_value_heads=2, use_cache=False,
            bos_token_id=None, eos_token_id=None,
            rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
        )  # fmt: skip
        vision = {"depth": 4, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
        config = hf.Qwen2VLConfig(
            text_config=text, vision_config=vision, image_token_id=image,
            vision_start_token_id=start, vision_end_token_id=end,
        )  # fmt: skip
        model = hf.Qwen2VLForConditionalGeneration(config).train()
        grids = [(16, 16)], [(12, 20), (16, 24)], [(32, 24)], [(8, 8), (24, 16), (20, 28)]
        batches = [batch(images) for images in (*grids, [(40, 32)])]
        return model, lambda step: model(**batches[step]).loss

    assert fits(make, 0.35, steps=5).solves <= 4


def test_scripted_blocks():
    def make():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = nn.Sequential(*(torch.jit.script(block()) for _ in range(8)), nn.Linear(32, 1))
        batches = torch.randn(3, 2048, 32)
        return model, lambda step: model(batches[step]).square().mean()

    with torch.jit.optimized_execution(False):  # Or its own results change as it warms up.
        fits(make, 0.4)


class Packed(nn.ModuleList):
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        for layer in self:
            packed, _ = layer(packed)
        return nn.utils.rnn.pad_packed_sequence(packed)[0]


def test_lstms_on_packed_sequences():
    def make():
        model = Packed(nn.LSTM(32, 32) for _ in range(6))
        batches, lengths = torch.randn(2, 8, 512, 32), torch.randint(4, 9, (2, 512))
        return model, lambda step: model(batches[step], lengths[step]).square().mean()

    fits(make, 0.45, steps=2)


def test_a_ctc_loss_outside_the_model():
    def make():
        model = nn.Sequential(*(block() for _ in range(12)), nn.Linear(32, 16))
        frames, targets = torch.randn(3, 256, 8, 32), torch.randint(1, 16, (3, 8, 100))
        lengths = torch.full((8,), 256), torch.randint(60, 101, (8,))

        def loss(step):
            return functional.ctc_loss(model(frames[step]).log_softmax(-1), targets[step], *lengths)

        return model, loss

    fits(make, 0.35)


class Propagation(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(32, 32) / 6 for _ in range(10))

    def forward(self, x, adjacency):
        for weight in self.weights:
            mixed = functional.layer_norm(adjacency @ (x @ weight), (32,))
            x = x + functional.dropout(functional.gelu(mixed), 0.1)
        return x


def test_sparse_products():
    def make():
        model, features = Propagation(), torch.randn(3, 2048, 32)
        edges, weights = torch.randint(2048, (2, 32768)), torch.rand(32768) / 16
        adjacency = torch.sparse_coo_tensor(edges, weights, (2048, 2048), check_invariants=True)
        adjacency = adjacency.coalesce()
        return model, lambda step: model(features[step], adjacency).square().mean()

    fits(make, 0.5)
