"""BECLR."""
