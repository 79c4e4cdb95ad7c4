"""The site that `make docs` builds."""

from rwalk_avalanche import __version__

project, release = "rwalk_avalanche", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
