"""fx umap"""

from collections.abc import Sequence

from fx.cli.common import run_command
from fx.cli.manifold import run_manifold
from fx.manifold.umap import UMAP


def main(arguments: Sequence[str]) -> None:
    run_command("umap", arguments, run_manifold, UMAP, method_class=UMAP)
