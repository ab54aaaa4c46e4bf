"""Matching Networks."""
