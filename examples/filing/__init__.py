"""Helpers for `filing_report.py`: reading a filing, and the analysis that runs in the box."""
