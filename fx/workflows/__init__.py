"""The Python function behind each analysis command, and its result."""
