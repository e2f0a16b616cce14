"""The same as `fx tsne`: run it with --help for the options."""

import sys

from fx.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["tsne", *sys.argv[1:]]))
