"""Build the manual as a site: `sphinx-build -W docs dist/site`."""

import os

import fieldwise

os.environ.setdefault("KERAS_BACKEND", "torch")  # the API reference imports the Keras layer

project, release = "fieldwise", fieldwise.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
smartquotes = False  # it would turn --option into a dash
myst_heading_anchors = 3
default_role = "code"  # docstrings mark code as Markdown does
autodoc_typehints = "none"
autodoc_member_order = "groupwise"
autodoc_inherit_docstrings = False
toc_object_entries_show_parents = "hide"


def _is_foreign(app, what, name, member, skip, options):
    """Leave out what our classes inherit from scikit-learn, PyTorch, Keras and Spark."""
    module = getattr(getattr(member, "fget", member), "__module__", None) or ""
    return skip or not module.startswith("fieldwise")


def setup(app):
    app.connect("autodoc-skip-member", _is_foreign)
