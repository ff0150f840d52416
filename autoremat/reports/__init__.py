"""What a plan does: as figures, text, JSON and a page."""

from autoremat.reports.listing import printable
from autoremat.reports.report import PlanReport, describe

__all__ = ["PlanReport", "describe", "printable"]
