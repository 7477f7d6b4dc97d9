"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<body>.*?)^ *```", re.M | re.S)
NOT_RUN = re.compile(r"<!-- not run: \S.*-->\s*\n\Z")
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|\b(?:src|href)=\"([^\"]+)\"")


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def examples(text):
    """(code, whether to run it) of each Python block; the code keeps its line numbers."""
    for block in FENCED.finditer(text):
        if block["language"] in ("python", "py"):
            body = re.sub(f"^{block['indent']}", "", block["body"], flags=re.M)
            code = "\n" * text.count("\n", 0, block.start("body")) + body
            yield code, not NOT_RUN.search(text[: block.start()])


def script(text):
    """The page with all but its runnable code blanked, so that tracebacks give its own lines."""
    lines = []
    for code, runs in examples(text):
        if runs:
            lines += code.splitlines()[len(lines) :]
    return "\n".join(lines)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text("utf-8")), re.M)
    return {re.sub(r"[^\w\- ]", "", title.strip().lower()).replace(" ", "-") for title in titles}


def test_blocks_are_found_in_order_with_their_line_numbers():
    text = (
        "```python\na = 1\n```\n```bash\nls\n```\n<!-- not run: needs a GPU -->\n"
        "```python\nb = 2\n```\n- item\n  ```python\n  if a:\n      c = 3\n  ```\n"
    )
    assert script(text) == "\na = 1" + "\n" * 11 + "if a:\n    c = 3"


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_examples_run(page, tmp_path):
    text = page.read_text("utf-8")
    for code, _ in examples(text):
        compile(code, page, "exec")
    if not script(text):
        return
    # A process of its own, since examples register extensions and patch other libraries.
    program = tmp_path / f"{page.stem.replace('-', '_')}_page.py"
    program.write_text(script(text), "utf-8")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [sys.executable, program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text("utf-8")))
    broken = []
    for link in map("".join, LINK.findall(prose)):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        found = page.parent / path if path else page
        if not found.exists() or (
            anchor and found.suffix == ".md" and anchor not in anchors(found)
        ):
            broken.append(link)
    assert broken == []
