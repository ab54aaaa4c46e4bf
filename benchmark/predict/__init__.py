"""Naming the class of unlabelled images, from a few labelled examples."""
