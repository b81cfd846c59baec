"""Coverage-guided fuzzing of what parses a stranger's bytes. CONTRIBUTING.md says how to run it."""
