"""Learners: how a task becomes a loss, and a support set becomes scores."""
