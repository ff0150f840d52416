"""What collectives cost: the latency and bandwidth of the links between ranks."""

from __future__ import annotations

import json
import math
import time
import weakref
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from autoremat import compat
from autoremat.compat import process_groups
from autoremat.ir import collectives, operators
from autoremat.ir.spec import Call, Outcome, Result

if TYPE_CHECKING:
    from autoremat.devices.device import Device

_IMAGINED = "imagined "
_COPIED_BY_GLOO = "all_gather", "unshard", "reduce_scatter"
_SMALL_PROBE, _LARGEST_PROBE, _PROBE_REPEATS = 64, 1 << 25, 3
_ON_A_HOST, _NETWORK = 8, 50e9
"""Assumed: a larger group spans hosts, whose cards each have 400 Gbit/s."""


@dataclass(frozen=True)
class Ring:
    """The speed of a group of `size` ranks, as assumed or measured."""

    size: int
    latency: float
    """Seconds for one collective on no data."""
    bandwidth: float
    """Bytes per second that each rank sends."""

    def seconds(self, nbytes: float) -> float:
        """To gather or to scatter a tensor of `nbytes` in all."""
        return self.latency + nbytes * (self.size - 1) / self.size / self.bandwidth


_measured: weakref.WeakKeyDictionary[Any, Ring] = weakref.WeakKeyDictionary()


def assumed_link(size: int, device: Device) -> Ring:
    card = device.prices.hardware
    bandwidth = card.interconnect or card.link
    return Ring(size, device.latency, min(bandwidth, _NETWORK) if size > _ON_A_HOST else bandwidth)


def imagined(link: Ring) -> str:
    """The name of a group that can be planned for and never run."""
    return _IMAGINED + json.dumps(astuple(link))


def link_of(group: str, device: Device) -> Ring:
    if group.startswith(_IMAGINED):
        return Ring(*json.loads(group.removeprefix(_IMAGINED)))
    found = process_groups.resolve(group)
    return _measured.get(found) or assumed_link(found.size(), device)


def measure_link(group: Any, nbytes: int, device: Device) -> None:
    """Time the group, once, on up to `nbytes`. All its ranks must call this with the same size."""

    def seconds(size: int) -> float:
        data, times = torch.zeros(size // 4, dtype=torch.float32, device=device.place), []
        for _ in range(1 + _PROBE_REPEATS):
            start = time.perf_counter()
            collectives.reduce_in_place(data, dist.ReduceOp.SUM, group)
            data[0].item()  # Waits for a GPU.
            times.append(time.perf_counter() - start)
        return min(times)

    if group not in _measured and group.size() > 1:
        nbytes = max(min(nbytes, _LARGEST_PROBE), _SMALL_PROBE)
        with compat.real_tensors():
            latency, large = seconds(_SMALL_PROBE), seconds(nbytes)
        sent = 2 * nbytes * (group.size() - 1) / group.size()
        # A probe that is mostly latency says nothing about the bandwidth.
        assumed = assumed_link(group.size(), device).bandwidth
        bandwidth = sent / (large - latency) if large > 2 * latency else assumed
        _measured[group] = Ring(group.size(), latency, bandwidth)


def outcome(call: Call, device: Device) -> Outcome:
    """What `call` returns and costs on `device`, without running it."""
    name, given, args = operators.name(call.op), call.operands[0].spec, call.args
    spec = given.contiguous(_shape(name, given.shape, args, device))
    if name == "shard":
        return Outcome(Result(spec, spec.nbytes), device.prices.traffic(2 * spec.nbytes))
    if name == "unshard":
        spec = spec._replace(stride=tuple(args[2]))
    if name == "transfer":
        moves, me = json.loads(args[-1])["moves"], dist.get_rank()
        sizes = (size for a, b, *_, size in moves if (a == me) != (b == me))
        copies = [math.prod(size) * given.dtype.itemsize for size in sizes]
        seconds = device.latency + sum(copies) / assumed_link(2, device).bandwidth
    else:
        largest = max(given.nbytes, spec.nbytes)
        is_sum = name == "all_reduce" or (name == "reduce_scatter" and device.is_host)
        seconds = link_of(args[-1], device).seconds(largest * (2 if is_sum else 1))
        copies = [] if given.is_contiguous else [given.nbytes]
        copies += [largest] if device.is_host and name in _COPIED_BY_GLOO else []
        copies += [largest] * 3 if name == "transpose_shards" else []
    workspace = sum(device.footprint(nbytes) for nbytes in copies)
    return Outcome(Result(spec, spec.nbytes), seconds, workspace)


def _shape(name: str, given: Sequence[int], args: Sequence[Any], device: Device) -> list[int]:
    shape = list(given)
    if name in ("transfer", "unshard"):
        shape = list(args[1])
    elif name == "shard":
        shape = [math.prod(shape) // args[2]]
    elif name == "all_gather":
        shape[:1] = [args[1] * (shape[0] if shape else 1)]
    elif name == "reduce_scatter":
        shape[0] //= args[2]
    elif name == "all_to_all":
        shape[0] = sum(args[1])
    elif name == "transpose_shards":
        size = link_of(args[-1], device).size
        shape[args[1]] *= size
        shape[args[2]] //= size
    return shape
