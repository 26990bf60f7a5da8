"""`report.html`: one self-contained page on how runs trained, and what their experts did. It never imports JAX."""

from zoo.reporting.page import write_report

__all__ = ["write_report"]
