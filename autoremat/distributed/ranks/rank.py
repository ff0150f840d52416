"""This process as one rank of many: replicated, sharded, or a stage of a pipeline."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from autoremat import devices
from autoremat.compat import dtensors, fsdp, pipelining, process_groups, zero
from autoremat.compat.gathering import Fsdp1, WeightGatherer
from autoremat.devices import links
from autoremat.distributed.channel import Peers, Ranks
from autoremat.distributed.fsdp import buffers
from autoremat.distributed.fsdp.units import Sharding
from autoremat.distributed.pipelines.pipeline import Pipeline, Stage, parameter_positions
from autoremat.distributed.pipelines.schedules import StepEnd, schedule_of
from autoremat.distributed.pipelines.step_memory import TracedChunk
from autoremat.distributed.ranks import agreement
from autoremat.distributed.ranks.agreement import Collectives, SharedSetting
from autoremat.distributed.ranks.setting import RankSetting
from autoremat.ir.seeds import Seeds
from autoremat.passes.capture import sources
from autoremat.passes.capture.captures import Match
from autoremat.passes.lowering.lower import lower
from autoremat.planning.allowance import situation
from autoremat.planning.job import Allowance, Job
from autoremat.planning.plan import Plan
from autoremat.planning.programs import PerCapture, joint_at
from autoremat.reports import PlanReport
from autoremat.values.budgets import BudgetError, BudgetWarning
from autoremat.values.errors import CaptureError, Origin

Forward = Callable[..., Any]
Planned = Callable[[Job, Hashable], Plan]
"""Gives the plan for a job, which is made anew only for a new key."""

_TRACED_WHOLE = "A model that is tensor-parallel or a pipeline's stage has to be traced whole."
_UNSHARED_NOTE = "No collective is rerun, since the ranks do not have one graph and plan in common."


class Rank:
    """What an engine knows of other ranks. With no process group it changes nothing."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        self._model, self._forward = model, forward
        self._sharding: Sharding | None = None
        self._gatherer: WeightGatherer | None = None
        """A library that shards the weights, and that no graph can drive."""
        self.reducing = 0
        """The bytes that a library takes in the backward pass to reduce the gradients."""
        self._call: pipelining.StageCall | None = None
        self._latest_stage: Stage | None = None
        self._known, self._serials = PerCapture(256), itertools.count(1)
        self._groups: dict[Any, None] = {}
        """Those that the graph's own collectives run on."""
        self._unions: set[Ranks] = set()
        """The ranks of each two meshes that a tensor is moved between."""
        self._measured: set[Any] = set()
        self._is_under_way = False
        """Whether the replicas have all found a plan once, and no longer wait for each other."""

    def refresh(self) -> bool:
        """Look again for sharding, which can be added at any time. Returns whether there is any."""
        model, self._call = self._model, None
        if not process_groups.is_started():
            return False
        states, self._call = fsdp.states_in(model), pipelining.current_call()
        self._gatherer = Fsdp1.of(model) or zero.Zero3.of(model)
        self.reducing = zero.reduction_bytes(model)
        if states != (self._sharding.states if self._sharding else ()):
            self._sharding = Sharding(model, states, self._forward) if states else None
        units = self._sharding.units if self._sharding else ()
        places = [weight.place for unit in units for weight in unit.weights if weight.place]
        managed = {id(weight.sharded) for unit in units for weight in unit.weights}
        others = (p for p in model.parameters() if id(p) not in managed)
        places += map(dtensors.placed, filter(dtensors.is_distributed, others))
        for mesh in {id(place.mesh): place.mesh for place in places}.values():
            self._groups |= dict.fromkeys(mesh.get_all_groups() if mesh.get_coordinate() else ())
        return bool(places) or self.is_part

    @property
    def is_part(self) -> bool:
        """Whether the model is sharded, tensor-parallel or a pipeline's stage."""
        return bool(self._sharding or self._gatherer) or self.has_fixed_shapes

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether it is tensor-parallel or a stage, which cannot be cut or run on the tape."""
        return bool(self._groups or self._unions or self._call)

    @property
    def is_stage(self) -> bool:
        return self._call is not None

    def gatherer(self, device: devices.Device, is_trained: bool = True) -> WeightGatherer:
        """What gathers the weights in a call that runs outside a graph."""
        if self._gatherer is not None:
            return self._gatherer
        if self._sharding is None:
            return WeightGatherer()
        units = self._sharding.units
        count = buffers.held_on_the_tape if is_trained else buffers.held_without_gradients
        held = count([unit.buffer_sizes() for unit in units], device.is_host)
        return WeightGatherer(frozenset(module for unit in units for module in unit.modules), held)

    def example(self, inputs: Any) -> Any:
        """The arguments as the model's forward would get them."""
        return self._sharding.cast_inputs(inputs) if self._sharding else inputs

    @contextlib.contextmanager
    def traceable(self, is_example: bool) -> Iterator[Forward]:
        """The function to trace. An error in the block is raised on all the graph's ranks."""
        sharding = self._sharding
        with self.failing_together():
            if self._gatherer is not None:
                raise CaptureError(f"is sharded by {self._gatherer.name}", origin=Origin())
            self._measure_links()
            if sharding is None:
                yield self._forward
            else:
                with sharding.traceable(is_example or sharding.top.is_running) as forward:
                    yield forward

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in the block is raised on all the graph's ranks."""
        try:
            yield
        except Exception as error:
            if isinstance(error, CaptureError) and self.has_fixed_shapes:
                fix = f"{error.fix} {_TRACED_WHOLE}".strip()
                self._peers().fail(CaptureError(error.reason, fix, error.origin))
            self._peers().fail(error)

    def together(self, plan: Callable[[Allowance | None], Any]) -> Any:
        """Call `plan`, and share a failure with the replicas. It gets an allowance in place of
        the budget if this rank has no plan but must finish a step that the others have begun."""
        try:
            return self._plan_among_replicas(plan)
        except Exception:
            if self._sharding is not None:
                self._sharding.top.abandon()
            raise

    def on_all(self, is_so: bool) -> bool:
        """Whether `is_so` is true on every rank that has a shard of the model. All must call it."""
        return all(self._replicas().share(is_so).values()) if self._sharding else is_so

    def plan(self, match: Match, seeds: Seeds, job: Job, planned: Planned) -> Plan | None:
        """None if it involves other ranks and nothing needs a gradient."""
        capture, is_trained = match.capture, any(match.capture.differentiable_outputs)
        if not (self.is_part or capture.placements.has_collectives):
            return planned(job, situation(job))
        try:
            found = self._collectives(match, seeds)
            stage = self._stage(match, seeds, job) if self._call and is_trained else None
        except Exception as error:
            self._peers().fail(error)
        peers = self._peers()
        if not is_trained:
            return peers.together(lambda: None)
        # A pipeline's schedule sets FSDP's switches itself, and always in the same way.
        key: Hashable = situation(job), self._sharding and self._sharding.switches()
        if stage is not None:
            key = stage.pipeline.version, stage.uses_least
        stage, own = None if job.runs_as_written else stage, stage
        if peers:
            entry = seeds, match.binding.sizes, key, job.besides, job.loss, job.allowance
            mine = self._known.get(capture, entry, lambda: (next(self._serials), found.digests()))
            graphs = peers.each(lambda: mine)
            digests = {rank: digests for rank, (_, digests) in graphs.items()}
            agreement.check_same(peers, digests, found)
        if not peers or found.crosses_meshes:
            job = dataclasses.replace(job, setting=RankSetting(stage))
            plan = peers.together(lambda: planned(job, key))
        else:
            tensors, serials = match.binding.tensors, tuple(n for n, _ in graphs.values())
            setting = SharedSetting(stage, peers=peers, in_graph=found, tensors=tensors)
            job = dataclasses.replace(job, setting=setting)
            plans = (planned(job, (serials, attempt)) for attempt in itertools.count())
            plan = next(plan for plan in plans if agreement.shards_are_valid(plan, tensors))
        self._latest_stage = own
        if own is not None and not own.uses_least:
            own.pipeline.plans[own.index] = plan.report
        return plan

    def accumulated(self) -> Collection[int] | None:
        """In a split backward, the positions of the inputs whose gradients the plan adds up."""
        call, stage = self._call, self._latest_stage
        splits = bool(call and not call.is_rehearsal and schedule_of(call).splits(call.stage_index))
        if self._sharding is not None:
            self._sharding.always_accumulates = splits
        return stage.parameters if stage and splits else None

    def reported(self, plan: Plan) -> PlanReport:
        report, stage = plan.report(), self._latest_stage
        if (self._groups or self._unions) and not isinstance(plan.job.setting, SharedSetting):
            report = dataclasses.replace(report, notes=(*report.notes, _UNSHARED_NOTE))
        return report if stage is None else stage.pipeline.reported(report, plan.job.is_compiled)

    def _peers(self) -> Peers:
        return Peers(self._groups, self._unions)

    def _replicas(self) -> Peers:
        if not process_groups.is_started():
            return Peers()
        wrapper = process_groups.replicating_wrapper(self._model)
        groups: Iterable[Any] = self._sharding.groups if self._sharding else ()
        if self._gatherer is not None or self.reducing:  # Those libraries span all the ranks.
            groups = [torch.distributed.group.WORLD]
        return Peers([*groups, *([wrapper.process_group] if wrapper else [])])

    def _plan_among_replicas(self, plan: Callable[[Allowance | None], Any]) -> Any:
        call, replicas = self._call, self._replicas()
        try:
            return self._among(replicas, lambda: plan(None))
        except BudgetError as error:
            if call is not None and StepEnd.of(call).error is None:
                StepEnd.of(call).fail(error)
                return self._among(replicas, lambda: plan(None))
            if call is not None or not (replicas and self._is_under_way) or self._peers():
                raise
            message = f"{error} The other ranks have begun this step, so it runs on that least."
            warnings.warn(message, BudgetWarning, stacklevel=1)
            return plan(Allowance(None))

    def _among(self, replicas: Peers, work: Callable[[], Any]) -> Any:
        """A failure of the first step is raised on all replicas. Later steps wait for no one.

        Under DDP's `no_sync` ranks may be out of step, so a failure waits for the call that syncs.
        """
        if not replicas or (self._is_under_way and self._call is None):
            return work()
        wrapper = process_groups.replicating_wrapper(self._model)
        if self._call is not None or wrapper is None or wrapper.require_backward_grad_sync:
            done, self._is_under_way = replicas.together(work), True
            return done
        try:
            return work()
        except Exception as error:
            replicas.fail(error)

    def _measure_links(self) -> None:
        groups = [group for group in self._groups if group not in self._measured]
        self._measured.update(groups)
        for group in groups:
            weights = [dtensors.local(p) for p in self._model.parameters() if p.requires_grad]
            # A gradient of this size is in the budget anyway.
            sizes = Peers([group]).share(max(w.nbytes for w in weights)) if weights else {}
            if len(sizes) > 1:
                links.measure_link(group, min(sizes.values()), devices.of(weights[0].device))

    def _collectives(self, match: Match, seeds: Seeds) -> Collectives:
        capture = match.capture
        found = self._known.get(capture, seeds, lambda: Collectives.of(capture.joint(seeds)))
        self._groups |= dict.fromkeys(map(process_groups.resolve, found.groups))
        self._unions.update(found.calls if found.crosses_meshes else ())
        return found

    def _stage(self, match: Match, seeds: Seeds, job: Job) -> Stage:
        """Register this graph as a chunk of the rank's pipeline."""
        call, capture, sizes = self._call, match.capture, match.binding.sizes
        assert call is not None
        # On torch's schedule, to go with it: a table of ours would keep the modules alive.
        known = vars(call.schedule).setdefault("autoremat_pipelines", {})
        schedule = schedule_of(call)
        if schedule not in known:
            _check_chunks(call, self._model)
            known[schedule] = Pipeline(schedule, call.chunks)
        tensors, has_failed = match.binding.tensors, StepEnd.of(call).error is not None
        stage = Stage(known[schedule], call.stage_index, parameter_positions(tensors), has_failed)

        def chunk() -> TracedChunk:
            made = RankSetting().chunk(lower(joint_at(capture, seeds, sizes)), stage)
            own = {*self._model.parameters(), *self._model.buffers()}
            given = (dtensors.local(tensor) for tensor in tensors if tensor not in own)
            inputs = sum(devices.of(tensor.device).footprint(tensor.nbytes) for tensor in given)
            return dataclasses.replace(made, inputs=inputs)

        traced = self._known.get(capture, (seeds, sizes, stage.is_last, "chunk"), chunk)
        stage.pipeline.register(call.stage_index, self, job.options.limit, traced)
        return stage


def _check_chunks(call: pipelining.StageCall, model: nn.Module) -> None:
    chunks, own = call.chunks, set(model.parameters())
    for index, chunk in chunks.items():
        patched = (vars(m).get(name) for m in chunk.modules() for name in ("forward", "_autoremat"))
        if not any(sources.is_ours(type(patch)) for patch in patched):
            raise ValueError(
                f"A rank's budget covers all its chunks, but stage {index} is not optimized. Call "
                "optimize on every chunk of the rank, with the same budget."
            )
    if not own.issuperset(chunks[call.stage_index].parameters()):
        raise ValueError(
            f"Only a part of stage {call.stage_index} is optimized. Call optimize on the module "
            "that the PipelineStage is given."
        )
