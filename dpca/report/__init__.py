"""report.html: one file that works offline."""

from dpca.report.page import render

__all__ = ["render"]
