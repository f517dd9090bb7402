"""Run the worked examples of the manual, and write their output into it.

    python -m scripts.run_doc_examples

An example is a fenced block. In a `console` block each `$ graphferry ...` line is a command, and in a
`pycon` block each `>>>` line is Python. The blocks of one page share a folder, which holds a copy of
`fixtures/`, and a namespace. tests/test_docs.py holds the pages to what this gives.
"""

from __future__ import annotations

import contextlib
import doctest
import io
import re
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

from click.testing import CliRunner

from graphferry import GraphFerryError
from graphferry.cli import main as command_line

ROOT = Path(__file__).parent.parent
_BLOCK = re.compile(r"^```(console|pycon)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def pages() -> list[Path]:
    every = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return [page for page in every if _BLOCK.search(page.read_text(encoding="utf-8"))]


def with_real_output(text: str) -> str:
    """`text`, with each example followed by what it prints now."""
    namespace: dict[str, Any] = {}

    def run(block: re.Match[str]) -> str:
        kind, body = block.groups()
        return f"```{kind}\n{_console(body) if kind == 'console' else _python(body, namespace)}```"

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(ROOT / "fixtures", "fixtures")
        return _BLOCK.sub(run, text)


def _console(body: str) -> str:
    transcript = ""
    for line in re.findall(r"^\$ (.*)$", body, re.MULTILINE):
        program, *words = shlex.split(line)
        assert program == "graphferry", line
        result = CliRunner().invoke(command_line, words, catch_exceptions=False)
        # Progress shows only on a slow machine.
        transcript += f"$ {line}\n" + re.sub(r"(?m)^\[\d+ s\] .*\n", "", result.output)
    return transcript


def _python(body: str, namespace: dict[str, Any]) -> str:
    transcript = ""
    for example in doctest.DocTestParser().get_examples(body):
        with contextlib.redirect_stdout(printed := io.StringIO()):
            try:
                exec(compile(example.source, "<example>", "single"), namespace)
            except GraphFerryError as error:
                print(f"{type(error).__name__}: {error}")
        first, *rest = example.source.splitlines()
        lines = [f">>> {first}", *(f"... {line}".rstrip() for line in rest)]
        transcript += "\n".join([*lines, printed.getvalue()])
    return transcript


def main() -> None:
    for page in pages():
        page.write_text(with_real_output(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
