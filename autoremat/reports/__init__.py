"""What a plan does: as figures, text, JSON and a page."""

from autoremat.reports.report import PlanReport, describe, load_plan, on_one_scale

__all__ = ["PlanReport", "describe", "load_plan", "on_one_scale"]
