"""Imports follow the layers of docs/architecture.md."""

import ast

from support import ROOT

LAYERS = [
    *("utils", "numerics", "data", "core", "priors", "algorithms", "families", "models"),
    *("methods", "fitting", "functions", "diagnostics", "uncertainty", "imputation", "selection"),
]
MODEL_LAYERS = {"families", "models"}


def find_imported_layers(layer):
    package = ROOT / "jaxem"
    paths = [*package.glob(f"{layer}/**/*.py"), *package.glob(f"{layer}.py")]
    assert paths
    return {
        f"{node.module}.{alias.name}".split(".")[1]
        for path in paths
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxem")
        for alias in node.names
    }


def test_no_layer_imports_a_later_one():
    for index, layer in enumerate(LAYERS):
        assert find_imported_layers(layer) <= set(LAYERS[: index + 1]), layer


def test_generic_layers_import_no_model_or_family():
    for layer in LAYERS[LAYERS.index("methods") :]:
        assert not find_imported_layers(layer) & MODEL_LAYERS, layer
