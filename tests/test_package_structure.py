"""Static checks of the package's import graph, and of the names that it holds in strings."""

import ast
from graphlib import TopologicalSorter
from pkgutil import resolve_name

from weedrepro.stages import STAGES, resolve_function
from weedrepro.stages.run_state import NO_PART_OF_A_STAGE
from weedrepro.utils.io import PACKAGE_DIRECTORY

# A module may import from its own layer and from earlier ones.
LAYERS = [
    {"errors", "nvidia"},
    {"utils"},
    {"dataset"},
    {"generator", "detector", "synthesis"},
    {"analysis"},
    {"plots"},
    {"settings", "workflow"},
    {"report"},
    {"stages", "starter"},
    {"commands"},
    {"cli", "launcher", "__main__"},
]


def build_import_graph():
    """Return the package's modules that each module imports, including imports inside functions."""
    paths = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    del paths["weedrepro"]
    graph = {}
    for module, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.update([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
        graph[module] = imported & paths.keys()
    return graph


def get_layer_index(module):
    return next(index for index, layer in enumerate(LAYERS) if module.split(".")[1] in layer)


def test_import_graph_has_no_cycle():
    TopologicalSorter(build_import_graph()).prepare()


def test_imports_follow_the_layer_order():
    edges = [(module, target) for module, targets in build_import_graph().items() for target in targets]
    assert [(module, target) for module, target in edges if get_layer_index(target) > get_layer_index(module)] == []


def test_every_function_name_in_stages_resolves():
    for stage in STAGES.values():
        gallery_names = [f"galleries:{name}" for name in stage.pictures.values()]
        for name in (stage.call, *stage.charts.values(), *gallery_names):
            assert callable(resolve_function(name)), name


def test_every_name_excluded_from_stage_code_resolves():
    for name in NO_PART_OF_A_STAGE:
        assert resolve_name(name)
