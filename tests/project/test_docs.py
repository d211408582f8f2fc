"""Runs each Python and shell block of the manual, and follows its links.

A comment on the line before a block, which readers do not see, changes that:

    <!-- not run: it installs packages -->
    <!-- needs backend: gl -->
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from support.language import TALKER, Toy
from support.vision_models import face_bundle, spots

import litegpu
from litegpu import vision
from litegpu.testing import GraphBuilder

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
FENCE = re.compile(r"^(?:<!-- (?P<mark>[^\n]*) -->\n+)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.M | re.S)

NOT_RUN, NEEDS = "not run: ", "needs backend: "
NOT_CODE = ("", "text", "toml", "json", "dockerfile", "c", "glsl", "mermaid")

# What a page's Python takes for granted.
PRELUDES = {
    "plugins.md": """
import litegpu, litegpu.testing
from litegpu.plugin import *
litegpu.testing.register_limited(litegpu.devices()[0].id, "mine")
""",
}


class Block(NamedTuple):
    page: Path
    line: int
    mark: str
    language: str
    code: str

    def __str__(self):
        return f"{name_of(self.page)}:{self.line}"


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks_of(page):
    text = page.read_text("utf-8")
    for found in FENCE.finditer(text):
        line = text.count("\n", 0, found.start("code"))
        yield Block(page, line, found["mark"] or "", found["language"], found["code"])


BLOCKS = [block for page in PAGES for block in blocks_of(page)]
SHELL = [block for block in BLOCKS if block.language == "sh" and not block.mark.startswith(NOT_RUN)]
PYTHON = [block for block in BLOCKS if block.language == "python" and not block.mark.startswith(NOT_RUN)]


@pytest.fixture
def folder(tmp_path):
    """The files that the manual speaks of."""
    b = GraphBuilder()
    features = b.op("CONV_2D", b.input(b.random(1, 8, 8, 3), name="image"), b.random(4, 3, 3, 3), b.random(4))
    (tmp_path / "model.tflite").write_bytes(b.build(b.op("SOFTMAX", b.op("MEAN", features, [1, 2]))))
    Image.fromarray(b.rng.integers(0, 256, (20, 30, 3), np.uint8)).save(tmp_path / "photo.png")
    (tmp_path / "face_landmarker.task").write_bytes(face_bundle())
    vision.write_video(tmp_path / "video.gif", [(spots((40, 24)), 0.1), (spots(), 0.1)])
    (tmp_path / "model.litertlm").write_bytes(Toy(128, (16,), script=TALKER.script).litertlm())
    return tmp_path


def backends_for(blocks):
    """One is enough, and starting the others' drivers in every process would triple the time."""
    present = [device.backend for device in litegpu.devices()]
    named = [block.mark.removeprefix(NEEDS) for block in blocks if block.mark.startswith(NEEDS)]
    if not present or not set(named) <= set(present):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no device for this code")
    return named or present[:1]


def run(command, blocks, folder):
    environment = {
        **{name: value for name, value in os.environ.items() if name not in ("LITEGPU_BACKEND", "LITEGPU_DEVICE")},
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "LITEGPU_DISABLE": ",".join({"cl", "gl", "vk"} - set(backends_for(blocks))),
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("block", SHELL, ids=str)
def test_shell_block(block, folder):
    run(["bash", "-euo", "pipefail", "-c", block.code], [block], folder)


@pytest.mark.parametrize("page", dict.fromkeys(block.page for block in PYTHON), ids=name_of)
def test_python_blocks(page, folder):
    """They share a process, but no names."""
    blocks = [block for block in PYTHON if block.page == page]
    lines = [PRELUDES.get(page.name, ""), "given = dict(globals())"]
    for block in blocks:
        # The blank lines give a traceback the page's line numbers.
        code = "\n" * block.line + block.code
        lines.append(f"exec(compile({code!r}, {str(page)!r}, 'exec'), dict(given))")
    run([sys.executable, "-c", "\n".join(lines)], blocks, folder)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
class TestPage:
    def test_no_block_is_passed_over_by_accident(self, page):
        blocks = list(blocks_of(page))
        assert 2 * len(blocks) == len(re.findall(r"^\s*```", page.read_text("utf-8"), re.M))
        for block in blocks:
            assert block.language in ("python", "sh", *NOT_CODE), str(block)
            if block.language == "python":
                compile(block.code, str(block), "exec")

    def test_relative_links_lead_somewhere(self, page):
        broken = []
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(link)
        assert broken == []


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in readme] == []


def test_every_environment_variable_is_documented():
    sources = [file for folder in ("core", "plugins", "tests") for file in (ROOT / folder).rglob("*.py")]
    used = {name for file in sources for name in re.findall(r"\bLITEGPU_[A-Z_]+\b(?=\")", file.read_text("utf-8"))}
    assert used == set(re.findall(r"^\| `(LITEGPU_\w+)`", prose(ROOT / "docs" / "install.md"), re.M))
