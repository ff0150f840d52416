"""Runs random training loops beside plain PyTorch, and prints the faults by kind.

    python benchmarks/random_steps.py 0 500           # the seeds from 0 to 499
    python benchmarks/random_steps.py 17 18 --shrink  # one seed, as a shorter program

tests/random_steps.py makes the loops and says what a fault is. Any fault makes the exit status 1.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import gc
import os
import sys
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--shrink", action="store_true", help="takes about ten runs a fault")
    parser.add_argument("--tiles", action="store_true", help="tile every span along one axis")
    parser.add_argument("--park", action="store_true", help="freeze and park most weights")
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # Ahead of this folder, since the generator's module has the name of this one.
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import random_steps

    seeds, by_kind = range(options.first, options.end), collections.defaultdict(list)
    for seed in seeds:
        gc.collect()
        gc.freeze()  # Each step collects, and torch goes on importing.
        generate = random_steps.with_tiles if options.tiles else random_steps.generate
        case = dataclasses.replace(generate(seed), parks=options.park)
        if fault := random_steps.check(case):
            if options.shrink:
                case, fault = random_steps.shrink(case, fault)
            by_kind[fault.kind].append(seed)
            print(f"# seed {seed}, {fault.kind}: {fault.detail}\n{case}", flush=True)
    print(f"{sum(map(len, by_kind.values()))} faults in {len(seeds)} seeds")
    for kind, failed in sorted(by_kind.items()):
        print(f"{kind}: {' '.join(map(str, failed))}")
    return int(bool(by_kind))


if __name__ == "__main__":
    sys.exit(main())
