"""What a user gets outside the checkout, and that the manual keeps up with it."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from support import PLAIN_MBT_RUN, ROOT, SPECS, lacking, mbt_run


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in found}


def test_init_writes_every_spec_and_overwrites_none(tmp_path):
    assert mbt_run("init", "lab", program=PLAIN_MBT_RUN, cwd=tmp_path).returncode == 0
    specs = tmp_path / "lab/specs"
    assert files_in(specs) == files_in(SPECS)
    result = mbt_run("validate", *specs.rglob("*.yaml"), program=PLAIN_MBT_RUN)
    assert (result.returncode, result.stdout.count(": valid")) == (0, len(list(SPECS.rglob("*.yaml")))), result.stderr
    (specs / "demo.yaml").write_text("mine")
    assert "Kept your own specs/demo.yaml" in mbt_run("init", cwd=specs.parent).stderr
    assert (specs / "demo.yaml").read_text() == "mine"


def test_the_plain_install_has_no_torch_and_previews(toy_spec, tmp_path):
    if "MBT_TEST_PLAIN" not in os.environ:
        lacking("plain", "needs MBT_TEST_PLAIN, the mbt-run of an install with no extra")
    assert subprocess.run(
        [Path(PLAIN_MBT_RUN).with_name("python"), "-c", "import torch"], capture_output=True
    ).returncode
    result = mbt_run("preview", toy_spec, program=PLAIN_MBT_RUN, cwd=tmp_path)
    assert ("3 of 512 tokens" in result.stdout, result.stderr) == (True, "")
    assert "needs the `local` extra" in mbt_run("apply", toy_spec, program=PLAIN_MBT_RUN, cwd=tmp_path).stderr


def test_the_spec_reference_is_what_the_schema_gives():
    assert mbt_run("schema", "--format", "markdown").stdout == (ROOT / "docs/reference.md").read_text()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_of_the_manual_leads_somewhere(page):
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [(page.parent / file if file else page, anchor) for file, anchor in links]
    assert [(path, at) for path, at in targets if not path.exists() or (at and at not in anchors(path))] == []
