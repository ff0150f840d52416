"""From a costed graph to a schedule. Imports no torch."""

from autoremat.planner.files import load_graph, save_graph
from autoremat.planner.problem import Op, Problem, Storage
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import InfeasibleError, Solution, solve

__all__ = [
    "InfeasibleError",
    "Op",
    "Problem",
    "Solution",
    "Storage",
    "load_graph",
    "save_graph",
    "simulate",
    "solve",
]
