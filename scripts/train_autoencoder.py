"""Alias for `fx train`. Run with --help to list the options."""

from fx.cli.main import program

if __name__ == "__main__":
    raise SystemExit(program("train"))
