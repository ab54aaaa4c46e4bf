"""CAMeLU and CAML: one in-context learner, on pseudo-tasks or on labelled ones."""
