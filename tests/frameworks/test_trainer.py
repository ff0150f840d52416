"""transformers' Trainer, on a model that is optimized and on one that is not."""

import pytest
import torch

import autoremat

import meter
import models
from helpers import assert_same, twins

hf = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


@pytest.fixture(autouse=True)
def _fresh_accelerator(monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def examples(count=32):
    """Each has another number of labels that count, and a column that the model does not take."""
    generator = torch.Generator().manual_seed(0)
    found = []
    for index in range(count):
        ids = torch.randint(3, 128, (48,), generator=generator)
        labels = ids.masked_fill(torch.arange(48) < 1 + index * 5 % 40, -100)
        found.append({"input_ids": ids, "labels": labels, "source": "unused"})
    return found


def trainer(model, folder, **settings):
    defaults = {"per_device_train_batch_size": 4, "max_steps": 2, "save_strategy": "no"}
    arguments = hf.TrainingArguments(
        str(folder),
        gradient_accumulation_steps=4,
        learning_rate=0.01,
        logging_steps=1,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        **defaults | settings,
    )
    return hf.Trainer(model, arguments, train_dataset=examples(), eval_dataset=examples(8))


def history(trainer):
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return {key: [log[key] for log in logs] for key in ("loss", "grad_norm")}


def train(model, folder, **settings):
    run = trainer(model, folder, **settings)
    run.train()
    return history(run) | dict(model.state_dict())


def decoder():
    return models.llama(layers=2, attention_dropout=0.1)[0]


@pytest.mark.parametrize(
    "settings",
    [{}, {"bf16": True}, {"label_smoothing_factor": 0.1, "neftune_noise_alpha": 5.0}],
    ids=["fp32", "bf16", "loss and noise added by Trainer"],
)
def test_accumulation_with_uneven_labels(settings, tmp_path):
    model, plain = twins(decoder(), "70%")
    assert_same(train(model, tmp_path, **settings), train(plain, tmp_path, **settings))
    report = autoremat.report(model)
    assert report.overhead > 0
    assert (report.captures, report.opaque) == (1 + ("neftune_noise_alpha" in settings), ())


def test_default_options_give_the_same_losses(tmp_path):
    model, plain = twins(decoder(), "50%", exact=False, outputs=["loss"])
    ours, theirs = (train(twin, tmp_path, optim="sgd") for twin in (model, plain))
    assert_same(ours, theirs, rtol=1e-4, atol=1e-6)


def test_a_bf16_training_step_holds_the_budget(tmp_path):
    model, _ = twins(models.llama(layers=2, vocab_size=512)[0], "85%")
    run = trainer(model, tmp_path, bf16=True, max_steps=1)
    run.train()
    batch = next(iter(run.get_train_dataloader()))
    measured = meter.peak(lambda: run.training_step(model, batch, torch.tensor(100)))
    assert measured <= autoremat.report(model).budget


def test_its_checkpointing_is_taken_over(tmp_path):
    model, plain = twins(decoder(), "70%")
    with pytest.warns(UserWarning, match="takes it over"):
        ours = train(model, tmp_path, gradient_checkpointing=True)
    assert_same(ours, train(plain, tmp_path, gradient_checkpointing=True))
    assert not autoremat.report(model).opaque


def test_evaluate_generate_save_and_resume(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    model, plain = twins(decoder(), "70%", outputs=["loss"])
    ours = trainer(model, tmp_path / "ours", **saving)
    ours.train()
    theirs = trainer(plain, tmp_path, **saving)
    theirs.train()
    assert ours.evaluate()["eval_loss"] == theirs.evaluate()["eval_loss"]
    prompt = examples(1)[0]["input_ids"][None, :8]
    assert torch.equal(*(twin.generate(prompt, max_new_tokens=4) for twin in (model, plain)))

    ours.save_model(tmp_path / "final")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert_same(loaded.state_dict(), plain.state_dict())

    model, plain = twins(decoder(), "70%")
    resumed = []
    for twin, folder in ((model, tmp_path / "ours"), (plain, tmp_path)):
        run = trainer(twin, folder, **saving)
        run.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
        resumed.append(history(run) | twin.state_dict())
    assert_same(*resumed)
    assert_same(model.state_dict(), loaded.state_dict())
