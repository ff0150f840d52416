"""The scripts of training_scripts.py, plain, by callback and by launcher, in real processes.

    python benchmarks/switches.py alone torchrun zero2 zero3

The exit status is 1 if a step is over the budget or a loss differs. ZeRO needs deepspeed, which
compiles a helper on first use. Lightning's DeepSpeed strategy refuses the CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = str(Path(__file__).with_name("training_scripts.py"))
SHARE = 0.3
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
ACCELERATE = [
    "-m", "accelerate.commands.launch", "--use_deepspeed", "--num_processes=2",
    "--mixed_precision=no",
]  # fmt: skip
LAUNCHER = ["-m", "autoremat", "run", "--exact", "--time-limit", "1", "--budget"]
SETTINGS = {
    "alone": ([], ["trainer", "dpo", "lightning"], []),
    "torchrun": (TORCHRUN, ["trainer", "dpo", "lightning"], []),
    "zero2": (ACCELERATE, ["trainer", "dpo"], ["--zero", "2"]),
    "zero3": (ACCELERATE, ["trainer", "dpo"], ["--zero", "3"]),
}


def records(start, kinds, flags):
    """By script, each rank's losses and peaks."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *start, SCRIPT, folder, *kinds, *flags]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            first = [line for line in done.stderr.splitlines() if line.startswith("[rank0]")]
            sys.exit("\n".join(first) or done.stderr)
        files = {kind: sorted(Path(folder).glob(f"{kind}.*.json")) for kind in kinds}
        return {kind: [json.loads(path.read_text()) for path in files[kind]] for kind in kinds}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("settings", nargs="+", choices=SETTINGS)
    failed = False
    print(
        "| Setting | Script | Switch | Budget | Highest step | Losses |\n|---|---|---|--:|--:|---|"
    )
    for name in parser.parse_args().settings:
        start, kinds, flags = SETTINGS[name]
        plain = records(start, kinds, flags)
        peaks = {kind: max(max(r["peaks"]) for r in ranks) for kind, ranks in plain.items()}
        budget = int(SHARE * min(peaks.values()))  # One process runs them all.
        ways = {
            "callback": (start, kinds, [*flags, "--callback", f"{budget}B"]),
            "launcher": ([*start, *LAUNCHER, f"{budget}B"], kinds, flags),
        }
        for way, arguments in ways.items():
            for kind, ranks in records(*arguments).items():
                ours, theirs = max(max(r["peaks"]) for r in ranks), peaks[kind]
                is_same = [r["losses"] for r in ranks] == [r["losses"] for r in plain[kind]]
                shares = f"{budget / theirs:.1%} | {ours / theirs:.1%}"
                losses = "identical" if is_same else "DIFFERENT"
                print(f"| {name} | {kind} | {way} | {shares} | {losses} |", flush=True)
                failed |= ours > budget or not is_same
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
