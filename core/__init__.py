"""Errors, atomic files, the content cache, seeds, lineage, devices and progress."""
