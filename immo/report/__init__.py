"""One run or several as one HTML file that works offline."""

from immo.report.page import write_report

__all__ = ["write_report"]
