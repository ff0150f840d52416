"""Costed graphs built by hand or at random, and a brute-force search over them."""

import dataclasses
import heapq
import random

from autoremat.planner import Cap, Op, Problem, Reserve, Storage, Window


def chain(layers, size=100, cost=1.0):
    """Layer i makes storage i from i - 1, and its backward reads that again."""
    ops = [Op(f"f{i}", cost, (i - 1,) if i else (), (i,)) for i in range(layers)]
    ops.append(Op("seed", 0.0, (), (layers,), recomputable=False))
    for step, i in enumerate(reversed(range(layers))):
        grad = layers + step
        ops.append(Op(f"b{i}", cost, (i, grad), (grad + 1,), recomputable=False))
    return Problem(tuple(ops), (Storage(size),) * (2 * layers + 1), layers)


def random_problem(seed, forward=5, backward=4):
    """With workspaces, several outputs, reuse, held storages and operators that cannot rerun."""
    rng = random.Random(seed)
    ops, storages = [], []
    for number in range(forward + backward):
        is_forward = number < forward
        pool = range(len(storages))
        reads = {*pool[-1:], *rng.sample(pool, min(len(pool), rng.randint(0, 2 - is_forward)))}
        if not is_forward:
            reads.add(ops[forward + backward - 1 - number].makes[0] if number >= backward else 0)
        reads = tuple(sorted(reads))
        reuses = reads[:1] if rng.random() < 0.25 else ()
        sizes = [storages[reuses[0]].size if reuses else rng.randint(1, 20)]
        sizes += [rng.randint(1, 5)] * (rng.random() < 0.2)
        makes = tuple(range(len(storages), len(storages) + len(sizes)))
        storages += [Storage(size, held=rng.random() < 0.1) for size in sizes]
        workspace = rng.choice([0, 0, rng.randint(1, 15)])
        recomputable = is_forward and rng.random() < 0.9
        cost = float(rng.randint(1, 9))
        ops.append(Op(f"op{number}", cost, reads, makes, workspace, recomputable, reuses))
    return Problem(tuple(ops), tuple(storages), forward)


def constrained(problem, seed):
    """With reserves, windows and a cap, drawn at random."""
    rng, ops = random.Random(seed), range(len(problem.ops))

    def span():
        start, stop = sorted(rng.choices(ops, k=2))
        return start, rng.choice([stop, stop, None])

    made = sum(
        storage.size for storage in problem.storages[: problem.ops[problem.boundary].makes[0]]
    )
    is_capped = seed % 2 and not problem.ops[problem.boundary].reuses
    return dataclasses.replace(
        problem,
        reserves=tuple(Reserve(rng.randint(1, 15), *span(), "test") for _ in range(2)),
        caps=(Cap(made * 2 // 3, problem.boundary),) if is_capped else (),
        windows=tuple(
            Window(tuple(rng.sample(ops, 2)), (span(), span()), "test") for _ in range(2)
        ),
    )


def _breaks(problem, number, done, present):
    """Whether a cap or a window forbids the run, after `done` first runs."""
    if number == done:
        held = sum(problem.storages[storage].size for storage in present)
        return any(cap.op == number and held > cap.size for cap in problem.caps)
    windows = (window for window in problem.windows if number in window.ops)
    return not all(any(a < done and (b is None or b >= done) for a, b in w.spans) for w in windows)


def brute_force(problem, budget, staged=False):
    """The least added cost with first runs in order, by Dijkstra over what is resident.

    With `staged`, the reruns between two first runs must be in graph order. None if nothing fits.
    """
    size = [storage.size for storage in problem.storages]
    held = {number for number, storage in enumerate(problem.storages) if storage.held}
    # To keep the states few, what no run can read again goes at once, and what is free stays.
    wanted = [
        held.union(*(op.reads for n, op in enumerate(problem.ops) if n >= done or op.recomputable))
        for done in range(len(problem.ops) + 1)
    ]
    lasting = held | {storage for storage, own in enumerate(size) if not own}
    queue, seen = [(0.0, 0, -1, ())], set()
    while queue:
        cost, done, latest, resident = heapq.heappop(queue)
        if done == len(problem.ops):
            return cost
        if (done, latest, resident) in seen:
            continue
        seen.add((done, latest, resident))
        present = set(resident)
        for storage in present - lasting:
            heapq.heappush(queue, (cost, done, latest, tuple(sorted(present - {storage}))))
        for number in range(latest + 1, done + 1):
            op, again = problem.ops[number], number < done
            if (again and not op.recomputable) or not present.issuperset(op.reads):
                continue
            if _breaks(problem, number, done, present):
                continue
            need = sum(size[s] for s in (*present, *op.makes)) + op.workspace
            begun = (r for r in problem.reserves if r.start < done + (not again))
            need += sum(r.size for r in begun if r.stop is None or r.stop >= done)
            for reused in (None, *(s for s in op.reuses if s not in held)):
                if need - (0 if reused is None else size[reused]) <= budget:
                    left = present.union(op.makes) - {reused}
                    after = tuple(sorted(left & wanted[done + (not again)]))
                    rank = number if again and staged else -1
                    heapq.heappush(queue, (cost + again * op.cost, done + (not again), rank, after))
    return None
