"""`autoremat checkpoint convert` and `autoremat checkpoint inspect`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from autoremat.cli.console import reporting
from autoremat.distributed import CheckpointError, PipelineLayout
from autoremat.distributed.checkpoints.errors import quoted

_COUNT = click.IntRange(min=1)
_PATH = click.Path(path_type=Path)


def _boundaries(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of boundaries such as 0,3,7,12") from None


def _method(text: str) -> str | tuple[int, ...]:
    if text in ("uniform", "layer"):
        return text
    if "," not in text:
        raise click.BadParameter(f"{text!r} is not uniform, layer or boundaries such as 0,3,7,12")
    return _boundaries(text)


def _blocks(text: str) -> range:
    try:
        start, stop = map(int, text.split(":"))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a range such as 1:11") from None
    return range(start, stop)


def _source_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--from-pp", type=_COUNT, metavar="N", help="How many ranks wrote SRC."),
        click.option(
            "--from-boundaries",
            type=_boundaries,
            metavar="0,...,L",
            help="SRC's split. Needed if a chunk starts or ends with a layer that has no weights.",
        ),
        click.option(
            "--layer-prefix",
            metavar="NAME",
            help="The container of SRC's numbered layers, if several could be.",
        ),
        click.option(
            "--tie",
            nargs=2,
            multiple=True,
            metavar="NAME NAME",
            help="Two global names in SRC that are one weight. May be repeated.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


_SOURCE_NOTE = (
    "--from-pp, --from-boundaries, --layer-prefix and --tie describe torch.save files that "
    "autoremat did not write. A distributed checkpoint's .metadata is a pickle: open only "
    "those that you trust."
)


@click.group()
def checkpoint() -> None:
    """Convert and inspect pipeline checkpoints."""


@checkpoint.command(epilog=_SOURCE_NOTE)
@click.argument("src", type=_PATH)
@click.argument("dst", type=_PATH)
@click.option("--pp", type=_COUNT, metavar="N", help="Pipeline ranks. Required unless merging.")
@click.option("--vpp", type=_COUNT, metavar="M", help="Chunks on each rank.  [default: 1]")
@click.option(
    "--method",
    type=_method,
    metavar="uniform|layer|0,...,L",
    help="How to split the layers.  [default: layer if SRC used it, else uniform]",
)
@click.option(
    "--blocks", type=_blocks, metavar="START:STOP", help="The blocks, for --method layer."
)
@click.option(
    "--format",
    type=click.Choice(["distributed", "ranks", "merged"]),
    help="For load_checkpoint; a torch.save file a rank; or one state dict.  [default: as SRC]",
)
@click.option("--overwrite", is_flag=True, help="Replace DST once the new one is verified.")
@_source_options
def convert(
    src: Path,
    dst: Path,
    pp: int | None,
    vpp: int | None,
    method: str | tuple[int, ...] | None,
    blocks: range | None,
    format: str | None,
    overwrite: bool,
    **hints: Any,
) -> None:
    """Rewrite SRC as DST for another pipeline layout or format. SRC is never changed."""
    if format == "merged" and (pp, vpp, method, blocks) != (None,) * 4:
        raise click.UsageError("A merged file has no layout: drop --pp, --vpp, --method, --blocks.")
    if format != "merged" and pp is None:
        raise click.UsageError("Give the new layout with --pp, or use --format merged.")
    from autoremat.distributed.checkpoints import commands

    with reporting(CheckpointError, ValueError):
        source = commands.open_source(src, **hints)
        old = source.contents.layout
        method = method or ("layer" if old.method == "layer" else "uniform")
        if blocks is None and method == "layer":
            blocks = old.blocks
        layout = PipelineLayout(
            layers=old.layers, pp=pp or 1, vpp=vpp or 1, method=method, blocks=blocks
        )
        format = format or source.format
        commands.convert(source, dst, layout, format, overwrite)
    shape = "one state dict" if format == "merged" else f"{format}, {commands.describe(layout)}"
    click.echo(f"Wrote and verified {quoted(dst)}: {shape}")


@checkpoint.command(epilog=_SOURCE_NOTE)
@click.argument("src", type=_PATH)
@click.option("--quick", is_flag=True, help="Do not read the tensors to check them for damage.")
@_source_options
def inspect(src: Path, quick: bool, **hints: Any) -> None:
    """Check SRC for damage, and list its layout, layers and sizes."""
    from autoremat.distributed.checkpoints import commands

    with reporting(CheckpointError, ValueError):
        click.echo(commands.summarise(commands.open_source(src, thorough=not quick, **hints)))
