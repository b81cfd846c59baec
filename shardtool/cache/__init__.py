"""A folder of bounded size that the readers of a node fill as they go. CONTRIBUTING.md explains how they share it."""
