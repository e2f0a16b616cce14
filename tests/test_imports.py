import ast
from graphlib import TopologicalSorter
from pathlib import Path

import fx

PACKAGE_DIRECTORY = Path(fx.__file__).parent
LAYERS = [
    {"exceptions", "formatting", "typing"},
    {"runtime"},
    {"linalg"},
    {"core"},
    {"io"},
    {"viz"},
    {"linear", "neighbors"},
    {"cluster"},
    {"autoencoders", "embedding", "selection", "manifold"},
    {"preprocessing"},
    {"reconstruction"},
    {"model"},
    {"onnx_export", "feature_writer", "collection"},
    {"quality"},
    {"reports"},
    {"runs", "workflows"},
    {"cli"},
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names}


def get_imported_modules(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if isinstance(node, ast.ImportFrom) else []


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_imports_follow_layer_order():
    for path in PACKAGE_DIRECTORY.rglob("[!_]*.py"):
        package = path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            for module in get_imported_modules(node):
                if module == "fx" and not node.col_offset:  # It exports every public class.
                    assert LAYER_INDEX[package] >= LAYER_INDEX["model"], f"{path} imports fx"
                elif module.startswith("fx."):
                    imported_package = module.split(".")[1]
                    assert (
                        imported_package == package
                        or LAYER_INDEX[imported_package] < LAYER_INDEX[package]
                    ), f"{path} imports {module}"


def test_modules_have_no_import_cycle():
    module_paths = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts): path
        for path in PACKAGE_DIRECTORY.rglob("[!_]*.py")
    }
    import_graph = {name: set() for name in module_paths}
    for name, path in module_paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            for module in get_imported_modules(node):
                submodules = (f"{module}.{alias.name}" for alias in node.names)
                import_graph[name] |= {module, *submodules} & module_paths.keys()
    assert len(list(TopologicalSorter(import_graph).static_order())) == len(module_paths)


def test_modules_do_not_use_private_names_of_other_modules():
    """A class may access private members of its bases through `self` or `super()`."""
    external_objects = ("os", "torch", "cuda", "cpu", "mkldnn", "ops", "trainer", "connector")
    external_objects += ("tile", "t", "dispatcher")
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        tree = ast.parse(path.read_text("utf-8"))
        private_accesses = [
            n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and is_private(n.attr)
        ]
        local_names = {
            n.attr for n in private_accesses if ast.unparse(n.value) in ("self", "super()")
        }
        local_names |= {n.name for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)}
        for access in private_accesses:
            is_external = ast.unparse(access.value).rpartition(".")[2] in external_objects
            assert access.attr in local_names or is_external, f"{path}: {ast.unparse(access)}"
        for node in (n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)):
            assert not any(is_private(alias.name) for alias in node.names), path


def test_public_names_have_docstrings():
    assert all(getattr(fx, name).__doc__ for name in fx.__all__)
