"""Entry point for `python -m fx` and `torchrun -m fx`."""

from fx.cli.main import program

raise SystemExit(program())
