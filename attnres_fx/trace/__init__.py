"""Record one eager run of a model as an FX graph, leaving the model as it was."""
