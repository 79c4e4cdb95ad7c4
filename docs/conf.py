"""The site that `make docs` builds."""

from rwalk_avalanche import __version__

project, release = "rwalk_avalanche", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"


def offer_tables_as_files(app, page, source):
    """The tables lie outside the manual, so the site cannot link to them as pages."""
    tables = "../benchmarks/results/table_"
    source[0] = source[0].replace(f"]({tables}", f"](path:{tables}")


def setup(app):
    app.connect("source-read", offer_tables_as_files)
