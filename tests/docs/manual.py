"""Follows a page of the manual as its reader would.

- A block that starts with a comment such as `# plant.toml` is that file.
- Every other Python block is run, and so is each shell block that a `text` block follows.
- That `text` block is what it prints, with `...` for lines, or the end of one, that are left out.

`python -m tests.docs.manual [PAGE...]` writes the figures that the examples print today into the pages.
"""

import contextlib
import io
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)
# Not the digits of a name, such as P-17.
_FIGURE = re.compile(r"(?<![\w.-])-?\d+(?:,\d{3})*(?:\.\d+)?")
# Another CPU rounds differently, and a model's searches can then take another turn.
_TOLERANCE = 0.1


class Block(NamedTuple):
    language: str
    code: str
    prints: str

    @property
    def file(self):
        named = re.match(r"# (\w+\.(?:py|toml))\n", self.code)
        return named and named[1]

    @property
    def is_run(self):
        return bool(self.prints) or (self.language == "python" and not self.file)


def blocks(page, language=None):
    found = [Block(*parts) for parts in _BLOCK.findall(page.read_text(encoding="utf-8"))]
    return [block for block in found if language in (None, block.language)]


def follow(page, folder):
    """Yields each block that shows its output, with those lines as they are printed now. It changes directory."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    os.chdir(folder)
    names = {"__name__": "__main__"}
    for block in blocks(page):
        if block.file:
            _write(Path(block.file), block.code.partition("\n")[2])
        elif block.is_run:
            printed = _run_python(block.code, names) if block.language == "python" else _run_shell(block.code)
            assert block.prints or not printed, f"{page.name} does not show what this prints:\n{block.code}"
            if block.prints:
                yield block, _excerpt(printed, block.prints)


def figures_agree(shown, printed):
    """Those of a Python example are rounded, so they must be equal."""
    pairs = zip(_FIGURE.findall(shown.prints), _FIGURE.findall(printed), strict=True)
    tolerance = _TOLERANCE if shown.language == "sh" else 0
    numbers = ([float(figure.replace(",", "")) for figure in pair] for pair in pairs)
    return all(math.isclose(*pair, rel_tol=tolerance) for pair in numbers)


def _write(path, text):
    assert not path.exists() or path.read_text(encoding="utf-8") == text, f"the example's {path} differs"
    path.write_text(text, encoding="utf-8")


def _run_python(code, names):
    sys.path.insert(0, str(Path.cwd()))
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, names)
    finally:
        sys.path.pop(0)
    return printed.getvalue()


def _run_shell(code):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-ec", f"exec 2>&1\n{code}pwd"], capture_output=True, text=True, env=environment
    )
    assert not done.returncode, done.stdout
    printed, _, folder = done.stdout.rstrip().rpartition("\n")
    os.chdir(folder)
    return printed + "\n"


def _excerpt(printed, shown):
    """The printed lines that have the words of those shown, whatever their figures."""
    lines, patterns = shown.splitlines(), []
    for line in lines:
        words = _FIGURE.pattern.join(map(re.escape, _FIGURE.split(line.removesuffix("..."))))
        patterns.append(r"()(?:.*\n)*?" if line == "..." else f"({words}){'.*' * line.endswith('...')}\n")
    found = re.fullmatch("".join(patterns), printed)
    assert found, f"The manual shows:\n{shown}\nbut the example prints:\n{printed}"
    pairs = zip(found.groups(), lines, strict=True)
    return "".join(f"{text}{'...' * line.endswith('...')}\n" for text, line in pairs)


def refresh(page):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for block, printed in follow(page, Path(folder)):
            before, after = (f"{block.code}```\n\n```text\n{text}" for text in (block.prints, printed))
            page.write_text(page.read_text(encoding="utf-8").replace(before, after), encoding="utf-8")


if __name__ == "__main__":
    for each in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        refresh(each)
