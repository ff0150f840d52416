"""Training scripts as people write them, which also measure each of their steps.

    python benchmarks/training_scripts.py OUT trainer dpo lightning [--callback BUDGET] [--zero 2]

Without --callback nothing here imports autoremat. Each rank writes OUT/KIND.RANK.json.
"""

import argparse
import json
import os
from pathlib import Path

import torch
from torch import nn

import meter

WORDS = ["<pad>", "<eos>", *(f"w{n}" for n in range(62))]
STEPS, BATCH, LENGTH = 3, 4, 256


class Record:
    def __init__(self):
        self.losses, self.peaks = [], []

    def step(self, step):
        found = []
        self.peaks.append(meter.peak(lambda: found.append(step())))
        self.losses.append(found[0].item())
        return found[0]


def llama(layers=6):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, hidden_size=32,
        intermediate_size=128, num_hidden_layers=layers, num_attention_heads=2, use_cache=False,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    import tokenizers
    import transformers

    numbers = {word: n for n, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, WORDS[-1]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def tokens(length=LENGTH):
    return torch.randint(2, len(WORDS), (2 * STEPS * BATCH, length))


def texts(length):
    return ["".join(f"{WORDS[n]} " for n in row) for row in tokens(length)]


def settings(folder, **more):
    return {
        "output_dir": str(folder), "max_steps": STEPS, "per_device_train_batch_size": BATCH,
        "learning_rate": 1e-2, "logging_steps": 1, "report_to": [], "save_strategy": "no",
        "disable_tqdm": True, "use_cpu": True, "bf16": False,
    } | more  # fmt: skip


def measured(kind, record):
    class Measured(kind):
        def training_step(self, *args, **kwargs):
            step = super().training_step
            return record.step(lambda: step(*args, **kwargs))

    return Measured


def trainer(record, folder, callbacks, **more):
    import transformers

    arguments = transformers.TrainingArguments(**settings(folder, **more))
    rows = [{"input_ids": row, "labels": row} for row in tokens()]
    kind = measured(transformers.Trainer, record)
    run = kind(llama(), arguments, train_dataset=rows, callbacks=callbacks)
    run.train()
    return run


def dpo(record, folder, callbacks, lora=False, **more):
    import datasets
    import peft
    import trl

    # The loss otherwise takes 32,768 floats a token, whatever the vocabulary.
    trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = len(WORDS)
    arguments = trl.DPOConfig(**settings(folder, **{"gradient_checkpointing": False} | more))
    pairs = {"prompt": texts(32), "chosen": texts(95), "rejected": texts(95)}
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    run = measured(trl.DPOTrainer, record)(
        llama(),
        args=arguments,
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=tokenizer(),
        callbacks=callbacks,
        **{"peft_config": adapters} if lora else {"ref_model": llama().eval()},
    )
    run.train()
    return run


def network(depth=12):
    def block():
        return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 32))

    return nn.Sequential(*(block() for _ in range(depth)), nn.Linear(32, 16))


def distilled(student, teacher):
    student, teacher = student.log_softmax(-1), (teacher / 2).softmax(-1)
    return nn.functional.kl_div(student, teacher, reduction="batchmean")


def lightning(record, folder, callbacks, teacher=False, **more):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()
            self.teacher = network().requires_grad_(False) if teacher else None

        def training_step(self, batch, index):
            found = self.network(batch)
            loss = distilled(found, self.teacher(batch)) if teacher else found.square().mean()
            self.log("loss", loss)
            return loss

        def optimizer_step(self, epoch, index, optimizer, closure):
            optimizer.zero_grad()
            optimizer.step(lambda: record.step(closure))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.network.parameters(), 1e-2)

    run = lightning.Trainer(
        accelerator="cpu", devices=int(os.environ.get("WORLD_SIZE", 1)), max_steps=STEPS,
        default_root_dir=folder, callbacks=callbacks, logger=False, enable_checkpointing=False,
        enable_progress_bar=False, enable_model_summary=False, **more,
    )  # fmt: skip
    run.fit(Module(), torch.utils.data.DataLoader(torch.randn(2048 * STEPS, 32), 1024))
    return run


def loop(record, folder, callbacks):
    student, teacher = network(), network()
    optimizer = torch.optim.AdamW(student.parameters(), 1e-2)

    def step(batch):
        with torch.no_grad():
            targets = teacher(batch)
        loss = distilled(student(batch), targets)
        loss.backward()
        return loss

    for batch in torch.randn(STEPS, 1024, 32):
        record.step(lambda batch=batch: step(batch))
        optimizer.step()
        optimizer.zero_grad()


def run(kind, folder, budget=None, options=None, **more):
    """The record of the steps, and the framework's trainer."""
    callbacks, record = [], Record()
    if budget is not None:
        import autoremat

        name = "LightningCallback" if kind == "lightning" else "TrainerCallback"
        callbacks = [getattr(autoremat.integrations, name)(budget, **options or {})]
    torch.manual_seed(0)
    return record, globals()[kind](record, Path(folder, kind), callbacks, **more)


def zero(stage):
    import accelerate

    # accelerate starts DeepSpeed only where it expects an accelerator, and then finds no ranks.
    on_cpus = "gloo", accelerate.DistributedType.MULTI_CPU
    accelerate.PartialState._prepare_backend = lambda *_, **__: on_cpus
    optimization = {
        "stage": stage, "reduce_bucket_size": 1024, "stage3_param_persistence_threshold": 64,
        "stage3_prefetch_bucket_size": 1024, "stage3_max_reuse_distance": 0,
        "stage3_max_live_parameters": 4096,
    }  # fmt: skip
    return {
        "zero_optimization": optimization,
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out")
    parser.add_argument("kinds", nargs="+", choices=["trainer", "dpo", "lightning", "loop"])
    parser.add_argument("--callback", metavar="BUDGET")
    parser.add_argument("--zero", type=int, choices=[1, 2, 3])
    arguments = parser.parse_args()
    more = {"deepspeed": zero(arguments.zero), "use_cpu": False} if arguments.zero else {}
    # In its second step, DDP frees the buckets that it was made with and allocates others.
    wrapper = nn.parallel.DistributedDataParallel
    wrapper.__init__ = meter.remembering()(wrapper.__init__)
    for kind in arguments.kinds:
        options = {"exact": True, "time_limit": 1}
        record, _ = run(kind, arguments.out, arguments.callback, options, **more)
        path = Path(arguments.out, f"{kind}.{os.environ.get('RANK', 0)}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(vars(record)))


if __name__ == "__main__":
    main()
