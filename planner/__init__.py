"""From a costed graph to a schedule. Imports no torch."""

from autoremat.planner.constraints import Cap, Link, Move, Reserve, Window
from autoremat.planner.files import load_graph, save_graph
from autoremat.planner.problem import Op, Problem, Storage
from autoremat.planner.simulator import simulate
from autoremat.planner.solver import InfeasibleError, Solution, solve

__all__ = [
    "Cap",
    "InfeasibleError",
    "Link",
    "Move",
    "Op",
    "Problem",
    "Reserve",
    "Solution",
    "Storage",
    "Window",
    "load_graph",
    "save_graph",
    "simulate",
    "solve",
]
