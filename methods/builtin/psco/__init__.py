"""PsCo."""
