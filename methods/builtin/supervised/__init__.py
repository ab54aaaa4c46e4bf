"""Ordinary supervised training of an encoder: the way to make a backbone that has seen no test class."""
