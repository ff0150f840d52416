"""The `autoremat` command. Commands import torch when they run, so that `--help` is quick."""

from __future__ import annotations

import click

from autoremat import __version__
from autoremat.cli.checkpoint import checkpoint
from autoremat.cli.plans import frontier, plan, show
from autoremat.cli.run import run
from autoremat.cli.sizes import max_batch, max_seq


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="autoremat")
def main() -> None:
    """Train PyTorch models within a memory budget."""


for command in (run, plan, frontier, max_batch, max_seq, show, checkpoint):
    main.add_command(command)
