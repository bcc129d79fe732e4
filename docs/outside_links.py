"""A MkDocs hook that gives the manual a page for each linked file outside docs/.

Pages link to examples and source files by relative path, which works in the repository. MkDocs
publishes only docs/, so this hook adds the linked files as pages and redirects the links to them.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINKED_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def page_of(file):
    """Return where the page of a file lies, as a path under docs/."""
    if file.is_relative_to(DOCS):
        return file
    page = DOCS / "repository" / file.relative_to(ROOT)
    return page if page.suffix == ".md" else page.with_name(f"{page.name}.md")


def markdown_of(file):
    """Return the Markdown of a file's page. Source code is shown as one block."""
    text = file.read_text("utf-8")
    if file.suffix == ".md":
        return text
    return f"# {file.relative_to(ROOT)}\n\n````{file.suffix[1:]}\n{text}````\n"


def linked_files(file):
    """Return the existing files that a Markdown file links to, by the path as it is written."""
    if file.suffix != ".md":
        return {}
    paths = LINKED_PATH.findall(file.read_text("utf-8"))
    targets = {path: (file.parent / path).resolve() for path in paths}
    return {path: target for path, target in targets.items() if target.is_file()}


def with_links_to_pages(file):
    """Return a file's page with its links redirected. MkDocs reports any broken link."""
    folder = page_of(file).parent
    redirected = {
        path: os.path.relpath(page_of(target), folder)
        for path, target in linked_files(file).items()
    }
    return LINKED_PATH.sub(lambda path: redirected.get(path[0], path[0]), markdown_of(file))


def on_files(files, config):
    sources = []
    for page in files.documentation_pages():
        sources.append(DOCS / page.src_uri)
        page.content_string = with_links_to_pages(sources[-1])
    for source in sources:  # the list grows, since an added page has links too
        for target in linked_files(source).values():
            if target in sources or target.is_relative_to(DOCS):
                continue
            sources.append(target)
            files.append(
                File.generated(
                    config,
                    page_of(target).relative_to(DOCS).as_posix(),
                    content=with_links_to_pages(target),
                    inclusion=InclusionLevel.NOT_IN_NAV,
                )
            )
    return files
