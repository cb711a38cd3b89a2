"""Each page's ```python blocks, and the `dfgpu` lines of its ```sh blocks, run in order."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

import dfgpu

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# At the start of a line, perhaps after settings, or at the end of the README's install line.
COMMAND = re.compile(r"(?:^|&& \.venv/bin/)((?:\w+=\S* )*dfgpu .*)", re.MULTILINE)


def examples(text):
    """(language, line number, code)"""
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(3))
        code = re.sub(f"(?m)^{block[1]}", "", block[3])
        if block[2] == "python":
            yield "python", line, code
        elif block[2] == "sh":
            yield from (("sh", line, found) for found in COMMAND.findall(code.replace("\\\n", "")))


def skip_without_extra(message):
    if "which cannot be imported" in message:
        pytest.skip(message)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "examples").mkdir()
    shutil.copy(ROOT / "examples" / "glass.txt", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace = {"__name__": "__main__"}
    for language, line, code in examples(page.read_text(encoding="utf-8")):
        if language == "sh":
            done = subprocess.run(code, shell=True, capture_output=True, text=True, timeout=300)
            skip_without_extra(done.stderr)
            assert done.returncode == 0, f"{page.name}:{line}: {code}\n{done.stderr}"
            continue
        try:
            exec(compile("\n" * line + code, page, "exec"), namespace)
        except dfgpu.DfgpuError as error:
            skip_without_extra(str(error))
            raise


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", re.sub(r"`[^`\n]*`", "", prose))
    assert not [link for link in links if not (page.parent / link).exists()]


def test_examples_are_found():
    page = (
        "```sh\npip install . && .venv/bin/dfgpu info\nls\nA=1 dfgpu plan \\\n  m.txt\n```\n"
        "```text\ndfgpu never\n```\n- item\n  ```python\n  x = 1\n  ```\n"
    )
    found = [code for _, _, code in examples(page)]
    assert found == ["dfgpu info", "A=1 dfgpu plan   m.txt", "x = 1\n"]
