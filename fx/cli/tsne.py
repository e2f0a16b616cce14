"""fx tsne"""

from collections.abc import Sequence

from fx.cli.common import run_command
from fx.cli.manifold import run_manifold
from fx.manifold.tsne import TSNE


def main(arguments: Sequence[str]) -> None:
    run_command("tsne", arguments, run_manifold, TSNE, method_class=TSNE)
