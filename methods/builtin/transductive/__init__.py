"""Classifiers on a frozen backbone that read all of an episode's queries together."""
