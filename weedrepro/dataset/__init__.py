"""Annotated images: their sources, readers and writers, groups, splits, and the simulated field."""
