"""The same as `fx embed`: run it with --help for the options."""

from fx.cli.main import program

if __name__ == "__main__":
    raise SystemExit(program("embed"))
