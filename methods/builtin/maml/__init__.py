"""MAML, and its two unsupervised forms: UMTRA, and MAML on CAMeLU's pseudo-tasks."""
