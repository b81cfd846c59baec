"""Coverage-guided fuzzing of what parses a stranger's bytes. docs/failures.md says how to run it."""
