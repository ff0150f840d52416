"""Calls without gradients keep to the budget, and are never refused."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import autoremat
from autoremat.engine.engine import Engine
from autoremat.planning import comparison

import meter

hf = pytest.importorskip("transformers")
MIB = 2**20
both_modes = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def language_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(4096, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4096))


def llama():
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=4096, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=2, pad_token_id=0,
    )  # fmt: skip
    return hf.LlamaForCausalLM(config)


def loss_of(model, ids):
    return functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())


@both_modes
@pytest.mark.parametrize("budget", [12 * MIB, "20%"])
def test_evaluation_fits_where_training_does(mode, budget):
    model, plain, ids, found = language_model(), language_model(), torch.randint(4096, (4, 256)), []
    autoremat.optimize(model, budget, time_limit=0.5)
    loss_of(model, ids).backward()
    report = autoremat.report(model)
    with mode():
        for _ in range(2):
            assert meter.peak(lambda: found.append(loss_of(model, ids))) <= report.budget
        torch.testing.assert_close(found, [loss_of(plain, ids)] * 2)
    assert not found[0].requires_grad and autoremat.report(model) == report


def test_a_batch_of_as_many_tokens_in_other_rows_picks_its_own_tiles(empty_cache, monkeypatch):
    compared, run = [], comparison._Comparison.run
    monkeypatch.setattr(comparison._Comparison, "run", lambda *a: compared.append(1) or run(*a))
    counts = []
    for shape in ((32, 32), (4, 256), (4, 256)):
        model = autoremat.optimize(language_model(), 12 * MIB, time_limit=0.5)
        step = functools.partial(loss_of, model, torch.randint(4096, shape))
        with torch.no_grad():
            assert meter.peak(step) <= 12 * MIB
        counts.append(len(compared))
    assert counts[1] - counts[0] == counts[0] > 0 and counts[2] == counts[1]


@both_modes
def test_a_wide_mlp_runs_in_tiles_before_any_training(mode):
    model, x = (
        nn.Sequential(nn.Linear(32, 2048), nn.GELU(), nn.Linear(2048, 32)),
        torch.randn(2048, 32),
    )
    plain, found = copy.deepcopy(model), []
    autoremat.optimize(model, 4 * MIB, time_limit=0.5)
    with mode():
        assert meter.peak(lambda: found.append(model(x))) <= 4 * MIB
        torch.testing.assert_close(found[0], plain(x))


def test_a_call_that_cannot_fit_warns_and_is_right():
    model, ids = autoremat.optimize(language_model(), MIB, exact=True), torch.randint(4096, (256,))
    with torch.no_grad():
        for _ in range(2):
            with pytest.warns(autoremat.BudgetWarning):
                assert torch.equal(model(ids), language_model()(ids))


@pytest.mark.parametrize("calls", [1, 3])
def test_results_that_are_held_from_before_a_step_count_in_it(calls):
    layers = (m for _ in range(8) for m in (nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)))
    model, x = autoremat.optimize(nn.Sequential(*layers), 8 * MIB), torch.randn(1024, 64)

    def step():
        with torch.no_grad():
            references = [model(torch.cat([x] * (3 // calls))) for _ in range(calls)]
        (model(x) - references[0][:1024]).square().mean().backward()
        model.zero_grad()

    assert all(meter.peak(step) <= 8 * MIB for _ in range(3))


def test_a_call_between_a_forward_and_its_backward_shares_the_budget():
    layers = (m for _ in range(8) for m in (nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)))
    model, x = nn.Sequential(*layers), torch.randn(1024, 64)
    autoremat.optimize(model, 8 * MIB, exact=True, time_limit=0.5)

    def step():
        loss = model(x).square().mean()
        with torch.no_grad():
            reference = model(x.repeat(2, 1)[:1536])
        (loss * reference.mean()).backward()

    for _ in range(3):
        model.zero_grad()
        assert meter.peak(step) <= 8 * MIB + 2 * x.nbytes  # The larger batch is not counted.


def test_generation_records_only_the_prompt(monkeypatch):
    model, ids, calls = autoremat.optimize(llama(), 4 * MIB), torch.randint(1, 4096, (2, 64)), []
    run_alone = Engine.run_alone
    monkeypatch.setattr(Engine, "run_alone", lambda *given: calls.append(1) or run_alone(*given))
    settings = {"max_new_tokens": 8, "do_sample": False}
    assert torch.equal(model.generate(ids, **settings), llama().generate(ids, **settings))
    assert len(calls) == 1


def test_a_trainers_evaluation_fits(tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4096, (4, 256))]

    def evaluated(callbacks):
        peaks = []

        class Metered(hf.Trainer):
            def evaluation_loop(self, *given, **named):
                loop, found = super().evaluation_loop, []
                peaks.append(meter.peak(lambda: found.append(loop(*given, **named))))
                return found[0]

        settings = hf.TrainingArguments(
            tmp_path, max_steps=1, use_cpu=True, report_to=[], save_strategy="no",
            eval_strategy="steps", eval_steps=1, eval_on_start=True, disable_tqdm=True,
        )  # fmt: skip
        trainer = Metered(llama(), settings, None, rows, rows, callbacks=callbacks)
        trainer.train()
        return [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log], peaks

    expected, plain = evaluated([])
    losses, peaks = evaluated([autoremat.integrations.TrainerCallback(12 * MIB, time_limit=0.5)])
    assert losses == pytest.approx(expected, rel=1e-5)
    assert len(peaks) == 2 and max(peaks) <= 12 * MIB < min(plain)


def test_lightnings_validation_fits(tmp_path):
    lightning, peaks = pytest.importorskip("lightning"), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = language_model()

        def training_step(self, ids):
            return loss_of(self.model, ids)

        def validation_step(self, ids):
            self.log("loss", loss_of(self.model, ids))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    data = torch.utils.data.DataLoader(torch.randint(4096, (4, 256)), 4)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False,
        callbacks=[autoremat.integrations.LightningCallback(12 * MIB, time_limit=0.5)],
        enable_progress_bar=False, default_root_dir=tmp_path,
    )  # fmt: skip
    loop = trainer.fit_loop.epoch_loop.val_loop
    step = loop._evaluation_step
    loop._evaluation_step = lambda *given: peaks.append(meter.peak(lambda: step(*given)))
    trainer.fit(Module(), data, data)
    assert len(peaks) == 2 and max(peaks) <= 12 * MIB


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_is_compiled_where_it_fits(fullgraph):
    model, plain, graphs = autoremat.optimize(language_model(), 12 * MIB), language_model(), []
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=fullgraph)
    small, large, found = torch.randint(4096, (1, 8)), torch.randint(4096, (4, 256)), []
    with torch.no_grad():
        for _ in range(2):
            assert torch.equal(compiled(small), plain(small))
        assert graphs
        peak = meter.peak(lambda: found.append(loss_of(compiled, large)))
        torch.testing.assert_close(found[0], loss_of(plain, large))
    assert fullgraph or peak <= 12 * MIB
