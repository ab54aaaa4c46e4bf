"""From options to the models and episodes of a run. All input is checked here, before any long work."""
