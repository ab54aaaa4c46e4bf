"""A metric learned on CAMeLU's pseudo-tasks, with a closed-form classifier."""
