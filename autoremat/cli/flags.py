"""The options that the commands which plan a model have in common."""

from __future__ import annotations

from collections.abc import Callable

import click

from autoremat.values import hardware

Command = Callable[..., None]

MODEL_NOTE = (
    "MODEL is a Hugging Face name, a folder or a config.json, of which only the configuration is "
    "read. Or it is module:function or file.py:function, where the function returns a model and "
    "its example inputs, and may have the parameters batch and seq."
)
_COUNT = click.IntRange(min=1)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _mesh(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    pairs = [part.replace(" ", "").partition("=") for part in text.split(",")]
    mesh = {name: int(size) for name, _, size in pairs if size.isdecimal()}
    if len(mesh) < len(pairs):
        raise click.BadParameter(
            f"{text!r} is not a size for each of some dimensions, as in dp=8,tp=2. The dimensions "
            "are dp (FSDP), tp and pp."
        )
    return mesh


budget = together(
    click.option("--budget", required=True, metavar="SIZE", help="20GiB, 40%, min or auto."),
    click.option("--total", is_flag=True, help="Weights and optimizer state count against SIZE."),
    click.option(
        "--optimizer",
        type=click.Choice(["adamw", "adamw8bit", "adafactor", "muon", "momentum", "sgd"]),
        default="adamw",
        show_default=True,
        help="Whose state to count.",
    ),
    click.option(
        "--mesh",
        callback=_mesh,
        metavar="dp=N,tp=N",
        help="Answer for one GPU of these: dp is FSDP.",
    ),
)
batch = click.option("--batch", type=_COUNT, metavar="N", help="Samples a step.  [default: 1]")
seq = click.option(
    "--seq", type=_COUNT, metavar="N", help="Tokens a sample.  [default: up to 1024]"
)
model = together(
    click.argument("model"),
    click.option(
        "--hardware",
        metavar="GPU",
        help=f"{', '.join(hardware.KNOWN)}.  [default: h100; this machine for real weights]",
    ),
    click.option("--gpu-memory", metavar="SIZE", help="In place of the GPU's usual memory."),
    click.option("--offload", metavar="SIZE", help="Host memory for offloaded tensors."),
    click.option("--park", is_flag=True, help="Keep the frozen weights in host memory."),
    click.option("--images", type=_COUNT, metavar="N", help="Images in each sample's tokens."),
    click.option(
        "--image-size", type=_COUNT, metavar="PIXELS", help="Their side, if the model takes any."
    ),
    click.option("--lora", type=_COUNT, metavar="R", help="Train only rank-R adapters."),
    click.option(
        "--quantize",
        type=click.Choice(["nf4", "int8"]),
        help="Store the frozen weights as bitsandbytes does. Needs --lora.",
    ),
    click.option(
        "--dtype",
        type=click.Choice(["bfloat16", "float16", "float32"]),
        help="Of the weights.  [default: the configuration's, or float32]",
    ),
    click.option(
        "--autocast",
        type=click.Choice(["bfloat16", "float16", "bf16", "fp16"]),
        is_flag=False,
        flag_value="bfloat16",
        help="Run the forward pass in mixed precision.  [alone: bfloat16]",
    ),
    click.option("--exact", is_flag=True, help="Allow only bit-identical plans."),
    click.option("--all-outputs", is_flag=True, help="Keep the logits as well as the loss."),
    click.option(
        "--time-limit",
        type=click.FloatRange(min=0, min_open=True),
        default=5.0,
        show_default=True,
        metavar="SECONDS",
        help="For each solve.",
    ),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")
