"""Trees of loose files: which files make one sample, and which class it has. Start at `trees`."""
