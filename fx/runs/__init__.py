"""Training runs and sweeps: their options, their directories and their reports."""
