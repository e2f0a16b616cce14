"""Analyses and HTML reports for the commands."""
