"""Threads, devices, memory, processes and files."""
