"""The manual's walk-through works as printed, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BINARY, ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("reports/*.md"), ROOT / "corpus/README.md"]


def squeezed(text):
    return " ".join(text.split())


def test_the_walk_through_goes_from_a_fault_to_a_green_gate(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = os.pathsep.join([str(Path(BINARY).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "ATTNFUZZ_PYTHON": sys.executable}
    blocks = re.findall(r"^```(sh|text)\n(.*?)^```", (ROOT / "docs/first-kernel.md").read_text(), re.M | re.S)
    printed = ""
    for language, text in blocks:
        if language == "sh":
            done = subprocess.run(["bash", "-ec", text], cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == ("# exits with 1" in text), done.stdout + done.stderr
            printed = squeezed(done.stdout)
        else:
            assert re.search(".*".join(re.escape(squeezed(part)) for part in text.split("...")), printed), printed
    assert "No findings" in printed and "@triton.jit" in (tmp_path / "repro.py").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
