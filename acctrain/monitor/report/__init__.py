"""One HTML page about one run or several. It has no scripts and loads nothing, so it can be mailed."""

from acctrain.monitor.report.page import write_report

__all__ = ["write_report"]
