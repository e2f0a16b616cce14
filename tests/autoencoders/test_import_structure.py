import ast
from graphlib import TopologicalSorter
from pathlib import Path

import fx

ROOT_DIRECTORY = Path(fx.__file__).parents[1]

IMPORT_SCRIPT = """
import sys, fx.autoencoders.estimators
assert "lightning" not in sys.modules
"""


def find_imported_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_autoencoder_modules_have_no_import_cycle():
    import_graph = {
        ".".join(path.relative_to(ROOT_DIRECTORY).with_suffix("").parts): {
            *find_imported_names(path)
        }
        for path in (ROOT_DIRECTORY / "fx/autoencoders").rglob("*.py")
    }
    assert "fx.autoencoders.base" in import_graph["fx.autoencoders.estimators"]
    TopologicalSorter(import_graph).prepare()


def test_estimators_do_not_import_lightning(spawn_process):
    process = spawn_process("-c", IMPORT_SCRIPT)
    assert process.wait(120) == 0, process.stdout.read()
