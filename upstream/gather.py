"""Gathering some definitions, and all that they use, into one module."""

import ast
import re
import sys

import black
import libcst as cst
from libcst import matchers


class LeaveOut(cst.CSTTransformer):
    """Removes the functions, arguments and statements that mention certain names."""

    def __init__(self, names, arguments):
        self.names, self.arguments = set(names), set(arguments)

    def mentions(self, node):
        return any(
            n.value in self.names for n in matchers.findall(node, matchers.Name())
        )

    def unless(self, condition, node):
        return cst.RemoveFromParent() if condition else node

    def leave_FunctionDef(self, original, node):
        return self.unless(node.name.value in self.names, node)

    def leave_Parameters(self, original, node):
        ordinary, keywords = (
            [p for p in group if p.name.value not in self.arguments]
            for group in (node.params, node.kwonly_params)
        )
        lone_star = isinstance(node.star_arg, cst.ParamStar) and not keywords
        star = cst.MaybeSentinel.DEFAULT if lone_star else node.star_arg
        return node.with_changes(params=ordinary, kwonly_params=keywords, star_arg=star)

    def leave_Arg(self, original, node):
        value = node.value.func if isinstance(node.value, cst.Call) else node.value
        last = value.attr if isinstance(value, cst.Attribute) else value
        return self.unless(
            isinstance(last, cst.Name) and last.value in self.arguments, node
        )

    def leave_DictElement(self, original, node):
        return self.unless(self.mentions(node), node)

    def leave_SimpleStatementLine(self, original, node):
        is_import = isinstance(node.body[0], (cst.Import, cst.ImportFrom))
        return self.unless(not is_import and self.mentions(node), node)

    def leave_If(self, original, node):
        return self.unless(self.mentions(node.test) or not node.body.body, node)


class Source:
    """One module's top-level definitions and imports, by the name that each binds."""

    def __init__(self, name, text):
        self.definitions, self.imports = {}, {}
        lines, end = text.splitlines(keepends=True), 0
        for node in ast.parse(text).body:
            chunk, end = "".join(lines[end : node.end_lineno]), node.end_lineno
            if isinstance(node, ast.Import):
                self.imports.update({a.asname or a.name: (None, a) for a in node.names})
            elif isinstance(node, ast.ImportFrom):
                package = name.split(".")[: -node.level] if node.level else []
                module = ".".join([*package, *filter(None, [node.module])])
                self.imports.update(
                    {a.asname or a.name: (module, a) for a in node.names}
                )
            elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                self.definitions[node.name] = chunk, node
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                target = (
                    node.targets[0] if isinstance(node, ast.Assign) else node.target
                )
                self.definitions.update(dict.fromkeys(names_in(target), (chunk, node)))


def names_in(node):
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]


def gather(texts, roots, docstring, ending="", homes=None):
    """The text of a module in which each definition follows those that it uses.

    :param texts: the source of each module that may be drawn on, by its dotted name.
    :param roots: (module, name) of each definition that is wanted.
    :param homes: for a name, a module to import it from in place of its own.
    """
    sources = {name: Source(name, text) for name, text in texts.items()}
    chunks, imports, visited, owners = [], {}, set(), {}

    def visit(module, name):
        source = sources[module]
        if (module, name) in visited:
            return
        visited.add((module, name))
        if name in source.definitions:
            if owners.setdefault(name, module) != module:
                raise SystemExit(f"{name} is in both {module} and {owners[name]}")
            chunk, node = source.definitions[name]
            for used in names_in(node):
                visit(module, used)
            if chunk not in chunks:
                chunks.append(chunk)
        elif name in source.imports:
            origin, alias = source.imports[name]
            origin = (homes or {}).get(name, origin)
            if origin in sources:
                visit(origin, alias.name)
            else:
                imports.setdefault(origin, set()).add(ast.unparse(alias))

    for root in roots:
        visit(*root)
    lines = [f"import {name}" for name in imports.pop(None, ())]
    lines += [
        f"from {m} import {', '.join(sorted(names))}" for m, names in imports.items()
    ]
    body = "\n\n".join(chunk.strip("\n") for chunk in chunks)
    header = [
        f'"""{docstring}"""',
        "from __future__ import annotations",
        *_sorted(lines),
    ]
    text = "\n\n".join([*header, body, ending])
    return black.format_str(text, mode=black.Mode({black.TargetVersion.PY38}))


def _sorted(lines):
    """The standard library, then other packages, then Avalanche."""
    groups = [[], [], []]
    for line in sorted(lines, key=lambda line: (line.startswith("from"), line)):
        package = re.split(r"[ .]", line)[1]
        groups[
            0 if package in sys.stdlib_module_names else 1 + (package == "avalanche")
        ].append(line)
    return ["\n".join(group) for group in groups]
