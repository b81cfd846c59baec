"""Work on Arrow data that every table format shares."""
