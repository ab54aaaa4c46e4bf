"""Classifiers on a frozen backbone, with no meta-training: what a trained method has to beat."""
