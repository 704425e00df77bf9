from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    """`lint-imports` compares siblings, so it misses a cycle through a package's `__init__.py`."""
    graph = grimp.build_graph("fieldwise", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()  # raises an error that names a cycle
