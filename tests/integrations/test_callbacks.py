"""The callbacks, in real trainers, beside the same runs without them."""

import io
import runpy
import sys
from pathlib import Path

import pytest
import torch
import training_scripts as scripts
from torch import nn

import autoremat

from helpers import QUICK, assert_same

hf, trl, lightning = map(pytest.importorskip, ("transformers", "trl", "lightning"))
load_file = pytest.importorskip("safetensors.torch").load_file

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
EXACT = {"exact": True, "time_limit": QUICK}


@pytest.fixture(autouse=True)
def _leave_the_libraries_as_they_were(monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    name = "_CHUNKED_LOGPROB_CHUNK_SIZE"
    monkeypatch.setattr(f"trl.trainer.utils.{name}", getattr(trl.trainer.utils, name))
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def at_30_percent(kind, folder, ours=None, **both):
    plain, theirs = scripts.run(kind, folder, **both)
    budget = int(0.3 * max(plain.peaks))
    record, run = scripts.run(kind, folder, budget, EXACT, **both, **ours or {})
    assert record.losses == plain.losses and len(plain.losses) == scripts.STEPS
    assert max(record.peaks) <= budget
    assert_same(run.model.state_dict(), theirs.model.state_dict())
    report = autoremat.report(run.model)
    assert autoremat.load_plan(folder / kind / "autoremat_report.json").budget == report.budget
    assert "autoremat plan" in (folder / kind / "autoremat_report.txt").read_text()
    return run, report


def test_trainer_runs_on_a_graph_and_logs(tmp_path, caplog):
    run, report = at_30_percent("trainer", tmp_path, {"gradient_checkpointing": True})
    assert (report.captures, report.opaque) == (1, ())
    assert caplog.text.count("takes over") == 1 and run.model.is_gradient_checkpointing
    logs = [log for log in run.state.log_history if "loss" in log]
    assert [log["autoremat_peak_gib"] for log in logs] == [report.predicted_peak / 2**30] * 3
    assert all(log["autoremat_added_time"] > 0 for log in logs)


@pytest.mark.parametrize("lora", [False, True], ids=["reference model", "adapters"])
def test_dpo_with_its_own_checkpointing(lora, tmp_path, caplog):
    at_30_percent("dpo", tmp_path, {"gradient_checkpointing": None}, lora=lora)
    assert caplog.text.count("takes over") == 1


@pytest.mark.parametrize("teacher", [False, True], ids=["one child", "teacher"])
def test_lightning(teacher, tmp_path):
    run, report = at_30_percent("lightning", tmp_path, teacher=teacher)
    assert not report.opaque
    assert run.callback_metrics["autoremat_peak_gib"] == pytest.approx(
        report.predicted_peak / 2**30
    )


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_a_teacher_that_the_trainer_does_not_show(is_first, tmp_path):
    def train(*callbacks):
        torch.manual_seed(0)
        record, teacher = scripts.Record(), scripts.network()

        class Distilling(scripts.measured(hf.Trainer, record)):
            def compute_loss(self, model, inputs, **_):
                teach = torch.no_grad()(teacher)
                targets = teach(inputs["input"]) if is_first else None
                found = model(inputs["input"])
                return scripts.distilled(found, targets if is_first else teach(inputs["input"]))

        rows = [{"input": row} for row in torch.randn(12, 256, 32)]
        arguments = hf.TrainingArguments(**scripts.settings(tmp_path))
        Distilling(scripts.network(), arguments, train_dataset=rows, callbacks=[*callbacks]).train()
        return record

    plain = train()
    budget = int(0.3 * max(plain.peaks))
    ours = train(autoremat.integrations.TrainerCallback(budget, **EXACT))
    assert ours.losses == plain.losses and max(ours.peaks) <= budget


def small(folder, callbacks, model=None, **more):
    torch.manual_seed(0)
    rows = [{"input_ids": row, "labels": row} for row in scripts.tokens(64)]
    arguments = hf.TrainingArguments(**scripts.settings(folder, **more))
    data = {"train_dataset": rows, "eval_dataset": rows[:4]}
    return hf.Trainer(model or scripts.llama(2), arguments, callbacks=callbacks, **data)


def test_evaluating_generating_saving_and_resuming_are_unchanged(tmp_path):
    class Looks(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            torch.save(model, file := io.BytesIO())
            assert b"autoremat" not in file.getvalue()
            self.text = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3)

    def outcome(name, start=None, *callbacks):
        every = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps"}
        run = small(tmp_path / name, [looks := Looks(), *callbacks], **every)
        run.train(start and str(tmp_path / start))
        assert not {"log", "compute_loss", "training_step"} & vars(run).keys()
        return {**run.model.state_dict(), "text": looks.text, "loss": run.evaluate()["eval_loss"]}

    callback, plain = autoremat.integrations.TrainerCallback("70%", **EXACT), outcome("plain")
    assert_same(outcome("ours", None, callback), plain)
    assert_same(outcome("resumed", "ours/checkpoint-2", callback), plain)


def test_a_total_counts_the_optimizer_and_other_models(tmp_path):
    callback = autoremat.integrations.TrainerCallback(autoremat.Budget(total="9MiB"), **EXACT)
    run = small(tmp_path, [callback], max_steps=1)
    run.train()
    weights = sum(weight.nbytes for weight in run.model.parameters())
    assert 3 * weights <= 9 * 2**20 - autoremat.report(run.model).budget < 3.1 * weights
    run.teacher = nn.Linear(1024, 2200)
    with pytest.warns(autoremat.BudgetWarning):
        run.train()


def test_qlora(tmp_path):
    peft, _ = map(pytest.importorskip, ("peft", "bitsandbytes"))
    scripts.llama(2).save_pretrained(tmp_path / "base")

    def train(*callbacks):
        torch.manual_seed(0)
        nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=nf4)
        lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(peft.prepare_model_for_kbit_training(base), lora)
        small(tmp_path, [*callbacks], model, max_steps=2).train()
        return model

    ours, plain = train(autoremat.integrations.TrainerCallback("60%", **EXACT)), train()
    assert_same(*(peft.get_peft_model_state_dict(model) for model in (ours, plain)))
    report = autoremat.report(ours)
    assert report.predicted_peak <= 0.6 * report.unplanned_peak and not report.opaque


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
def test_the_recipes_in_examples(name, tmp_path, monkeypatch):
    words = ["<pad>", "<eos>", "Spell", "out", ":", *"0123456789", "one", "two", "six"]
    monkeypatch.setattr(scripts, "WORDS", words)
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", len(words))
    torch.manual_seed(0)
    scripts.llama(2).save_pretrained(tmp_path), scripts.tokenizer().save_pretrained(tmp_path)

    def adapter(folder, *flags):
        given = "--model", tmp_path, "--steps", 2, "--output", tmp_path / folder, *flags
        monkeypatch.setattr(sys, "argv", [name, *map(str, given)])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
        return load_file(tmp_path / folder / "adapter_model.safetensors")

    ours, plain = adapter("ours"), adapter("plain", "--plain")
    assert_same(ours, plain)
    assert any(weight.any() for key, weight in ours.items() if "lora_B" in key)
    assert autoremat.load_plan(tmp_path / "ours/autoremat_report.json").predicted_peak > 0


def test_lightning_with_manual_optimization(tmp_path):
    class Adversarial(lightning.LightningModule):
        automatic_optimization = False

        def __init__(self):
            super().__init__()
            self.maker, self.critic = scripts.network(6)[:-1], scripts.network(6)

        def training_step(self, batch):
            for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
                record.step(lambda sign=sign: self.both(batch, sign))
                optimizer.step()
                self.zero_grad()

        def both(self, batch, sign):
            loss = sign * self.critic(self.maker(batch)).mean()
            self.manual_backward(loss)
            return loss

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.maker, self.critic)]

    def train(*callbacks):
        torch.manual_seed(0)
        off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        run = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            default_root_dir=tmp_path,
            callbacks=[*callbacks],
            **off,
        )
        run.fit(Adversarial(), torch.utils.data.DataLoader(torch.randn(2048, 32), 1024))

    plain = record = scripts.Record()
    train()
    budget, record = int(0.3 * max(plain.peaks)), scripts.Record()
    train(autoremat.integrations.LightningCallback(budget, **EXACT))
    assert record.losses == plain.losses and max(record.peaks) <= budget


def test_lightnings_yaml_can_name_it(tmp_path):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningArgumentParser

    parser = LightningArgumentParser()
    parser.add_lightning_class_args(lightning.Trainer, "trainer")
    settings = parser.parse_string(
        "trainer:\n callbacks:\n - class_path: autoremat.integrations.LightningCallback\n"
        "   init_args: {budget: 6GiB, exact: true, offload: 64GiB}\n"
    )
    callback = parser.instantiate(settings).trainer.callbacks[0]
    assert callback.budget == "6GiB" and callback.options["exact"]
    assert callback.options["offload"] == "64GiB"


def test_bad_input(tmp_path, monkeypatch):
    make = autoremat.integrations.TrainerCallback
    with pytest.raises(TypeError, match=r"no option 'exactly'.* exact, compile"):
        make("auto", exactly=True)
    with pytest.raises(ValueError, match="cannot be read"):
        make("lots")
    with pytest.raises(ValueError, match="exclude each other"):
        make("auto", exact=True, compile=True)
    with pytest.raises(ValueError, match="already optimized"):
        small(tmp_path, [make()], autoremat.optimize(scripts.llama(1), "min")).train()
    with pytest.raises(autoremat.BudgetError):
        small(tmp_path, [make("2KiB", **EXACT)], scripts.llama(1)).train()
    assert nn.Module._call_impl.__module__ == nn.Module.__module__

    monkeypatch.delitem(sys.modules, "autoremat.integrations.trainer")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"autoremat\[transformers\]"):
        autoremat.integrations.TrainerCallback()
