"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from urllib.parse import unquote

import pytest

from tests import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<body>.*?)^ *```", re.M | re.S)
NOT_RUN = re.compile(r"<!-- not run: \S.*-->\s*\n\Z")
FILE = re.compile(r"<!-- file: (\S+) -->\s*\n\Z")
RUN = re.compile(r"<!-- run -->\s*\n\Z")
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|\b(?:src|href)=\"([^\"]+)\"")


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def examples(text):
    """(code, whether to run it) of each Python block; the code keeps its line numbers."""
    for block in FENCED.finditer(text):
        if block["language"] in ("python", "py"):
            body = re.sub(f"^{block['indent']}", "", block["body"], flags=re.M)
            code = "\n" * text.count("\n", 0, block.start("body")) + body
            before = text[: block.start()]
            yield code, not NOT_RUN.search(before) and not FILE.search(before)


def script(text):
    """The page with all but its runnable code blanked, so that tracebacks give its own lines."""
    lines = []
    for code, runs in examples(text):
        if runs:
            lines += code.splitlines()[len(lines) :]
    return "\n".join(lines)


def marked(text, marker):
    """(the marker's match, the body) of each block that comes right after such a comment."""
    for block in FENCED.finditer(text):
        if found := marker.search(text[: block.start()]):
            yield found, block["body"]


def write_files(text, folder):
    for name, body in marked(text, FILE):
        (folder / name[1]).write_text(body, "utf-8")


def run(command, folder):
    programs = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PATH": programs, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text("utf-8")), re.M)
    return {re.sub(r"[^\w\- ]", "", title.strip().lower()).replace(" ", "-") for title in titles}


def test_blocks_are_found_in_order_with_their_line_numbers():
    text = (
        "```python\na = 1\n```\n```bash\nls\n```\n<!-- not run: needs a GPU -->\n"
        "```python\nb = 2\n```\n- item\n  ```python\n  if a:\n      c = 3\n  ```\n"
    )
    assert script(text) == "\na = 1" + "\n" * 11 + "if a:\n    c = 3"


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_examples_run(page, tmp_path):
    text = page.read_text("utf-8")
    for code, _ in examples(text):
        compile(code, page, "exec")
    if not script(text):
        return
    write_files(text, tmp_path)
    # A process of its own, since examples register extensions and patch other libraries.
    program = tmp_path / f"{page.stem.replace('-', '_')}_page.py"
    program.write_text(script(text), "utf-8")
    run([sys.executable, program], tmp_path)


@pytest.mark.slow
def test_the_tutorial_leads_to_a_verified_and_benchmarked_op(tmp_path):
    text = (ROOT / "docs/writing-extensions.md").read_text("utf-8")
    write_files(text, tmp_path)
    ((_, commands),) = marked(text, RUN)
    aliases = 'kernel-loader() { python -m kernel_loader "$@"; }'  # it may not be installed
    printed = run(["bash", "-ec", f"{aliases}\n{commands}"], tmp_path)
    assert re.search(r"softsign_cpp +ok +cpu: 6 passed", printed)
    assert re.search(r"softsign.*backward.*float32", printed) and "eager" in printed
    assert "2 passed" in printed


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
