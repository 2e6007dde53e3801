"""This module hides a real installation, so that the test is the same on every machine."""

raise ModuleNotFoundError(f"No module named {__name__!r}")
