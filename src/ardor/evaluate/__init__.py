"""Retrieval and conformance tests for any ARD registry."""
