"""This package writes one HTML page about runs. The page loads nothing and has no scripts, so it can be mailed."""

from acctrain.monitor.report.page import write_report

__all__ = ["write_report"]
