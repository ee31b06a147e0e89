"""Build with `sphinx-build -W -n docs build/docs`."""

project = html_title = "gpytorch_hat"
html_theme = "furo"
html_show_copyright = False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3

autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
# Names from other packages are not linked, so that the build needs no network.
nitpick_ignore_regex = [("py:exc", r"\w+Error"), ("py:class", r"(pandas|(gpy)?torch)\..*")]
