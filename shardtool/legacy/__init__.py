"""Code that only opens what earlier releases stored. It is frozen, and imported only for such files."""
