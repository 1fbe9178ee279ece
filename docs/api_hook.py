"""A MkDocs hook: `::: NAME` on the API page stands for that public name's docstring, read without importing it."""

import ast
import re
from pathlib import Path

from mkdocs.exceptions import PluginError

ROOT = Path(__file__).parent.parent
ENTRY = re.compile(r"^::: (\w+)$", re.MULTILINE)


def source_modules():
    """Of each public name, as a path from the repository's root: the package's own imports say where they are."""
    tree = ast.parse((ROOT / "toolkit" / "__init__.pyi").read_text(encoding="utf-8"))
    modules = {alias.name: node.module for node in tree.body for alias in node.names}
    return {name: f"toolkit.{one}" if in_toolkit(one) else one for name, one in modules.items()}


def in_toolkit(module):
    return (ROOT / "toolkit" / f"{module.replace('.', '/')}.py").is_file()


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "reference/api.md":
        return markdown
    modules = source_modules()
    if unmatched := modules.keys() ^ set(ENTRY.findall(markdown)):
        raise PluginError(f"api.md and the public names differ in: {', '.join(sorted(unmatched))}")
    return ENTRY.sub(lambda entry: f"[](){{#{entry[1]}}}\n\n::: {modules[entry[1]]}.{entry[1]}\n", markdown)
