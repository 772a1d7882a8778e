"""MkDocs hooks that let the same Markdown serve a Git host and the site.

Pages link to files outside docs/, such as examples and the changelog. Each such file becomes a page
of the site, and the links are pointed at it. A link to a missing file fails the strict build.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parent.parent
TOP_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
"""The path in a relative link."""


def on_files(files: Files, config: Any) -> Files:
    pages = [*TOP_PAGES, *(f"docs/{file.src_uri}" for file in files.documentation_pages())]
    linked = {
        _target(page, path)
        for page in pages
        for path in LINK.findall((ROOT / page).read_text("utf-8"))
    }
    for name, uri in TOP_PAGES.items():
        files.append(File.generated(config, uri, abs_src_path=str(ROOT / name)))
    for name in sorted(linked):
        if _uri(name).startswith("source/") and (path := ROOT / name).is_file():
            listing = f"# {name}\n\n````{path.suffix[1:]}\n{path.read_text('utf-8')}````\n"
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _uri(name), content=listing, inclusion=unlisted))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    uri = page.file.src_uri
    if uri.startswith("source/"):
        return markdown
    name = next((name for name, top in TOP_PAGES.items() if top == uri), f"docs/{uri}")
    folder = posixpath.dirname(uri) or "."
    return LINK.sub(lambda path: posixpath.relpath(_uri(_target(name, path[0])), folder), markdown)


def _target(page: str, path: str) -> str:
    """Return where a page's link leads, from the repository's root."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), path))


def _uri(name: str) -> str:
    """Return the place in the site of a file of the repository."""
    if name.startswith("docs/"):
        return name.removeprefix("docs/")
    return TOP_PAGES.get(name, f"source/{name}.md")
