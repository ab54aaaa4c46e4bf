"""Classification by the classes' names alone."""
