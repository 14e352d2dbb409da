"""The examples in the manual run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import torchwfa

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(language):
    return [
        pytest.param(block, id=path.stem)
        for path, text in PAGES.items()
        for block in re.findall(rf"```{language}\n(.*?)```", text, flags=re.DOTALL)
    ]


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize("text", blocks("csv"))
def test_log_examples(text, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    assert torchwfa.read_log(tmp_path / "log.csv").num_steps == text.count("\n") - 1


def test_links():
    links = [
        path.parent / link for path, text in PAGES.items() for link in re.findall(r"\]\(([\w./-]+)", text)
    ]
    assert [link for link in links if link.name != "https" and not link.exists()] == []
