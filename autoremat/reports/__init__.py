"""What a plan does: as figures, text, JSON and a page."""

from autoremat.reports.report import PlanReport, describe, on_one_scale

__all__ = ["PlanReport", "describe", "on_one_scale"]
