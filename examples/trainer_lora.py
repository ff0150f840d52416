"""Fine-tunes a chat model with LoRA under transformers' Trainer, within a memory budget.

    pip install transformers peft accelerate
    python examples/trainer_lora.py
    python examples/trainer_lora.py --layers 4 --steps 3    # a quick run on a CPU

The model learns to spell numbers out. Each batch is padded to its own length.
"""

import argparse
import random
import tempfile

import peft
import torch
import transformers

import autoremat

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def example(tokenizer, digits):
    """Only the answer counts towards the loss."""
    question = [{"role": "user", "content": f"Spell out the digits of {digits}."}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    answer = ", ".join(DIGITS[int(digit)] for digit in digits) + tokenizer.eos_token
    prompt_ids, answer_ids = (
        tokenizer.encode(t, add_special_tokens=False) for t in (prompt, answer)
    )
    return {"input_ids": prompt_ids + answer_ids, "labels": [-100] * len(prompt_ids) + answer_ids}


def parse():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="50%", help='such as "50%%", "2GiB" or "min"')
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--layers", type=int, help="keep only the first layers, to try it quickly")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--plain", action="store_true", help="without autoremat, for comparison")
    parser.add_argument("--output", help="a folder to save the adapter in")
    return parser.parse_args()


def main():
    arguments = parse()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    depth = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, **depth, use_kernels=False
    )
    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora)
    numbers = ("".join(random.choices("0123456789", k=random.randint(4, 16))) for _ in range(512))
    data = [example(tokenizer, number) for number in numbers]

    if not arguments.plain:
        # In place of gradient_checkpointing=True. Trainer needs only the loss while it trains, so
        # the logits need not be kept; evaluation and generation still get them.
        autoremat.optimize(model, arguments.budget, outputs=["loss"])

    with tempfile.TemporaryDirectory() as scratch:
        settings = transformers.TrainingArguments(
            scratch,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch_size,
            gradient_accumulation_steps=2,
            learning_rate=1e-3,
            bf16=arguments.bf16,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        transformers.Trainer(model, settings, data_collator=collator, train_dataset=data).train()

    if not arguments.plain:
        print(autoremat.report(model))
    if arguments.output:
        model.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
