"""The manual as a site. `make docs` builds it, and fails on a link that leads nowhere."""

project = html_title = "accuracy"
root_doc = "contents"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3
default_role = "code"  # docstrings quote names as Markdown does
html_static_path = ["style"]
html_css_files = ["outputs.css"]

autodoc_default_options = {
    "members": True,
    "undoc-members": True,  # a field needs no docstring
    "inherited-members": "object, str, Enum, BaseException, Sequence",  # all but from these
}
