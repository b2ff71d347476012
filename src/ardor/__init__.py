"""Ardor: Agentic Resource Discovery for Python."""

__version__ = "0.1.0"
