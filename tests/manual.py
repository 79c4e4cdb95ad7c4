"""Reading and running the code of the manual's pages."""

import re

from sample_files import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def execute(*sources):
    namespace = {}
    for source in sources:
        exec(source, namespace)
    return namespace


(SET_UP,) = blocks(ROOT / "docs/index.md")
