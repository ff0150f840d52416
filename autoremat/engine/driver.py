"""Plans and runs a model that is sharded, holds collectives, or is a stage of a pipeline."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from autoremat import devices
from autoremat.compat import dtensors, process_groups
from autoremat.devices import links
from autoremat.distributed.fsdp import fsdp
from autoremat.distributed.pipelines import schedules
from autoremat.distributed.pipelines.flight import Chunk, Course
from autoremat.distributed.pipelines.pipeline import Pipeline
from autoremat.distributed.pipelines.schedules import StageCall
from autoremat.distributed.rank_budget import Setting, Stage
from autoremat.distributed.ranks.agreement import Agreed, Agreement, Talk
from autoremat.distributed.ranks.channel import Peers, Ranks
from autoremat.engine.context import Context
from autoremat.engine.whole import WholeGraph
from autoremat.passes.capture.captures import Match, Region
from autoremat.passes.capture.python import sources
from autoremat.passes.lowering.lower import lower
from autoremat.planning.programs import PerCapture, joint_at
from autoremat.reports import PlanReport
from autoremat.runtime.program import run_program
from autoremat.values.budgets import BudgetError
from autoremat.values.errors import CaptureError

_pipelines: weakref.WeakKeyDictionary[Any, dict[Course, Pipeline]] = weakref.WeakKeyDictionary()
_UNSHARED_NOTE = "No collective is rerun, since the ranks do not have one graph and plan in common."


def among_replicas(
    model: nn.Module, work: Callable[[], Any], groups: Any = (), always: bool = False
) -> Any:
    """Do `work`. If it fails on one data-parallel rank, raise on all.

    Under DDP's `no_sync` ranks may be out of step, so a failure waits for the call that syncs.
    """
    wrapper = process_groups.replicating_wrapper(model) if process_groups.is_started() else None
    if wrapper is None and not groups:
        return work()
    peers = Peers([*groups, *([wrapper.process_group] if wrapper else [])])
    if always or wrapper is None or wrapper.require_backward_grad_sync:
        return peers.together(work)
    try:
        return work()
    except Exception as error:
        peers.fail(error)


def untraceable(error: CaptureError) -> CaptureError:
    fix = (
        f"{error.fix} A model that is sharded, runs collectives or is a pipeline's stage has to be "
        "traced whole."
    )
    return CaptureError(error.reason, fix.strip(), error.origin)


class Driver:
    def __init__(self, context: Context, forward: Callable[..., Any]) -> None:
        self._context, self._forward, self._budgeter = context, forward, context.budgeter
        self._whole = WholeGraph(context.options, context.budgeter, context.progress)
        self._agreement = Agreement(context.budgeter, self._whole)
        self._sharding: fsdp.Sharding | None = None
        self._regions: dict[object, Region] = {}
        self._talks, self._chunks = PerCapture(64), PerCapture(64)
        self._groups: dict[Any, None] = {}
        """Those that the graph's own collectives run on."""
        self._unions: set[Ranks] = set()
        self._measured: set[Any] = set()
        self._latest: Agreed | None = None

    @property
    def has_planned(self) -> bool:
        return self._latest is not None

    def is_needed(self) -> bool:
        """Asked at each call, since a model can be sharded after it has been optimized."""
        model = self._context.model
        if not process_groups.is_started():
            return False
        states = fsdp.states_in(model)
        if states != (self._sharding.states if self._sharding else ()):
            self._sharding = fsdp.Sharding(model, states, self._forward) if states else None
        units = self._sharding.units.values() if self._sharding else ()
        places = [weight.place for unit in units for weight in unit.weights if weight.place]
        managed = {id(weight.sharded) for unit in units for weight in unit.weights}
        others = (p for p in model.parameters() if id(p) not in managed)
        places += map(dtensors.placed, filter(dtensors.is_distributed, others))
        for mesh in {id(place.mesh): place.mesh for place in places}.values():
            self._groups |= dict.fromkeys(mesh.get_all_groups() if mesh.get_coordinate() else ())
        is_shared = states or places or self._groups or self._unions
        self._latest = self._latest if is_shared or schedules.current() else None
        return bool(is_shared or schedules.current())

    def claims(self, match: Match) -> bool:
        """Whether a graph that was traced as any other has turned out to hold collectives."""
        return match.capture.placements.has_collectives and bool(self._talk(match).calls)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        """Plan for an example, and give the budget. None if nothing needs a gradient."""
        if self._sharding and self._context.model in (top := self._sharding.top).modules:
            args, kwargs = top.cast_inputs((args, kwargs), True)
        _, agreed = self._plan(args, kwargs, None, is_hooked=True)
        return None if agreed is None else agreed.plan.budget

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, sharding = schedules.current(), self._sharding
        is_hooked = sharding is not None and sharding.is_running
        with sharding.abandoned_on_failure() if sharding else contextlib.nullcontext():
            try:
                match, agreed = self._plan(args, kwargs, call, is_hooked)
            except BudgetError as error:
                if call is None or call.watch().error is not None:
                    raise
                call.watch().fail(error)
                match, agreed = self._plan(args, kwargs, call, is_hooked)
        if agreed is None:
            with self._context.suspended():
                return self._forward(*args, **kwargs)
        stage = agreed.setting.stage
        splits = bool(call and stage and stage.pipeline.course.splits(stage.index))
        splits = splits and call is not None and not call.is_rehearsal
        if sharding is not None:
            sharding.always_accumulates = splits
        return run_program(
            match.capture,
            match.binding,
            agreed.plan.program,
            functools.partial(self._agreement.backward, agreed, match),
            always_asks=agreed.peers is not None,
            accumulated=stage.parameters if stage and splits else None,
        )

    def report(self) -> PlanReport | None:
        agreed = self._latest
        if agreed is None:
            return None
        report, stage = agreed.plan.report(), agreed.setting.stage
        is_compiled = self._context.options.compile
        if agreed.peers is None and (self._groups or self._unions):
            report = dataclasses.replace(report, notes=(*report.notes, _UNSHARED_NOTE))
        return report if stage is None else stage.pipeline.reported(report, is_compiled)

    def _plan(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], call: StageCall | None, is_hooked: bool
    ) -> tuple[Match, Agreed | None]:
        def plan() -> tuple[Match, Agreed | None]:
            self._measure_links()
            try:
                match = self._match(args, kwargs, is_hooked)
                talk, is_trained = self._talk(match), any(match.capture.differentiable_outputs)
                self._enter(match, call if is_trained else None)
            except Exception as error:
                Peers(self._groups, self._unions).fail(error)
            peers = Peers(self._groups, self._unions)
            if not is_trained:
                return peers.together(lambda: (match, None))
            agreement = self._agreement
            agreed = agreement.together(peers, match, talk) if peers else agreement.alone(match)
            stage = agreed.setting.stage
            if stage is not None and not stage.is_lean:
                stage.pipeline.plans[stage.index] = agreed.plan.report
            self._latest = agreed
            return match, agreed

        groups = self._sharding.groups if self._sharding else ()
        return among_replicas(self._context.model, plan, groups, always=call is not None)

    def _measure_links(self) -> None:
        groups = [group for group in self._groups if group not in self._measured]
        self._measured.update(groups)
        weights = [dtensors.local(p) for p in self._context.model.parameters() if p.requires_grad]
        for group in groups if weights else ():
            # A gradient of this size is in the budget anyway.
            sizes = Peers([group]).share(max(weight.nbytes for weight in weights))
            if len(sizes) > 1:
                links.measure_link(group, min(sizes.values()), devices.of(weights[0].device))

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_hooked: bool) -> Match:
        context, sharding = self._context, self._sharding
        if sharding is not None and context.options.update and context.options.update.early:
            raise NotImplementedError("update_in_backward does not work with fully_shard.")
        with self._region(is_hooked) as region:
            try:
                return context.match(region, args, kwargs)
            except CaptureError as error:
                raise untraceable(error) from error

    @contextlib.contextmanager
    def _region(self, is_hooked: bool) -> Iterator[Region]:
        context, sharding = self._context, self._sharding
        forward = sharding.forward(is_hooked) if sharding else self._forward
        if forward not in self._regions:
            self._regions[forward] = Region(context.model, forward, context.options.outputs)
        if self._groups or self._unions or schedules.current():
            self._regions[forward].fixed_shapes = "it is one rank's part of a larger graph"
        with sharding.traceable(forward) if sharding else contextlib.nullcontext():  # type: ignore[arg-type]
            yield self._regions[forward]

    def _talk(self, match: Match) -> Talk:
        capture = match.capture
        talk = self._talks.get(
            capture, capture.seeds, lambda: Talk.of(capture.joint(capture.seeds))
        )
        self._groups |= dict.fromkeys(map(process_groups.resolve, talk.groups))
        self._unions.update(talk.calls if talk.crosses_meshes else ())
        return talk

    def _enter(self, match: Match, call: StageCall | None) -> None:
        """Tell the budgeter what this call is part of."""
        budgeter, capture, sizes = self._budgeter, match.capture, match.binding.sizes
        switches = self._sharding.switches() if self._sharding else None
        budgeter.setting = Setting(is_distributed=True, sharding=switches)
        if call is None:
            return
        lines, chunks, course = _pipelines.setdefault(call.schedule, {}), call.chunks, call.course
        if course not in lines:
            _check_chunks(call, self._context.model)
            lines[course] = Pipeline(course, chunks)
        tensors = enumerate(match.binding.tensors)
        parameters = frozenset(n for n, tensor in tensors if isinstance(tensor, nn.Parameter))
        has_failed = call.watch().error is not None
        stage = Stage(lines[course], call.index, [*chunks.values()], parameters, has_failed)
        # The schedule sets FSDP's switches itself, and always in the same way.
        budgeter.setting = Setting(is_distributed=True, stage=stage)
        key = capture.seeds, sizes, stage.is_last
        chunk = self._chunks.get(capture, key, lambda: self._chunk_of(match))
        stage.pipeline.register(call.index, self, self._context.options.limit, chunk)

    def _chunk_of(self, match: Match) -> Chunk:
        capture, model = match.capture, self._context.model
        chunk = self._budgeter.chunk(lower(joint_at(capture, capture.seeds, match.binding.sizes)))
        own = {*model.parameters(), *model.buffers()}
        given = (dtensors.local(tensor) for tensor in match.binding.tensors if tensor not in own)
        inputs = sum(devices.of(tensor.device).footprint(tensor.nbytes) for tensor in given)
        return dataclasses.replace(chunk, inputs=inputs)


def _check_chunks(call: StageCall, model: nn.Module) -> None:
    chunks, own = call.chunks, set(model.parameters())
    for index, chunk in chunks.items():
        patched = (vars(m).get(name) for m in chunk.modules() for name in ("forward", "_autoremat"))
        if not any(sources.is_ours(type(patch)) for patch in patched):
            raise ValueError(
                f"A rank's budget covers all its chunks, but stage {index} is not optimized. Call "
                "optimize on every chunk of the rank, with the same budget."
            )
    if not own.issuperset(chunks[call.index].parameters()):
        raise ValueError(
            f"Only a part of stage {call.index} is optimized. Call optimize on the module that "
            "the PipelineStage is given."
        )
