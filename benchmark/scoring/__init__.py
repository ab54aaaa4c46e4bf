"""From a planned model to its scores. Importing any of it loads torch."""
