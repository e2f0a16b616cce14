"""Readers that turn files into sources of batches, and writers for the reverse."""
