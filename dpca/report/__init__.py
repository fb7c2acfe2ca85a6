"""report.html, one file that works offline; its figures; and a summary for notebooks."""

from dpca.report.page import render, summary

__all__ = ["render", "summary"]
