"""Errors, atomic files, the content cache, seeds, lineage, devices, torchrun's processes and logging."""
