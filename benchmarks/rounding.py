"""How far each way of running a step moves its gradients, as the distance to a float64 step.

    python benchmarks/rounding.py resnet

A ResNet at its initial weights magnifies any rounding, so the distance between two fp32 steps says
little about either. The workload must be without dropout.
"""

from __future__ import annotations

import argparse

import torch

import autoremat

import workloads


def gradients(work: workloads.Workload) -> torch.Tensor:
    work.model(**work.batch).loss.backward()
    trained = (weight for weight in work.model.parameters() if weight.requires_grad)
    return torch.cat([weight.grad.flatten() for weight in trained]).double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--budget", default="97%")
    args = parser.parse_args()
    wide = workloads.build(args.workload)
    wide.model.double()
    wide.batch = {key: x.double() if x.is_floating_point() else x for key, x in wide.batch.items()}
    reference = gradients(wide)
    settings = {
        "eager": lambda model: None,
        "channels-last": lambda model: model.to(memory_format=torch.channels_last),
        "torch.compile": lambda model: model.compile(),
        "compile=True": lambda model: autoremat.optimize(
            model, args.budget, compile=True, outputs=["loss"]
        ),
    }
    for name, prepare in settings.items():
        work = workloads.build(args.workload)
        prepare(work.model)
        print(f"{name:14}{(gradients(work) - reference).norm() / reference.norm():.1e}", flush=True)


if __name__ == "__main__":
    main()
