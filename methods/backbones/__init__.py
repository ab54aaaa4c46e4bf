"""Frozen feature extractors: finding their weights, loading them, and what they were trained on."""
