import ast
import subprocess
import sys
from pathlib import Path

import pytest

import torchwfa

ROOT = Path(__file__).parents[1]
RELEASED = ROOT.parent / "shared" / "released" / "check.py"
# Each may import only from those before it.
LAYERS = [
    "checks", "deadline", "bars", "threads", "storage", "ranks", "kernels", "functional", "automata",
    "algebra", "data", "models", "spectral", "policies", "envs", "planning", "evaluation", "formats",
    "learning", "service", "report", "cli",
]  # fmt: skip


def test_imports_run_one_way():
    package = Path(torchwfa.__file__).parent
    for path in set(package.rglob("*.py")) - {package / "__init__.py", package / "__main__.py"}:
        allowed = LAYERS[: LAYERS.index(path.relative_to(package).parts[0].removesuffix(".py")) + 1]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torchwfa"):
                used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                assert set(used) <= set(allowed), f"{path} imports {used}"


def test_the_layer_imports_nothing_heavy():
    script = "import sys; from torchwfa import WFA, ValueHead; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "torch" in loaded
    assert not {"hydra", "llvmlite", "matplotlib", "numba", "pandas", "pytorch_lightning", "scipy"} & set(
        loaded
    )


def test_every_public_name_is_documented():
    assert [name for name in torchwfa.__all__ if not getattr(torchwfa, name).__doc__] == []


def test_only_an_agent_reads_its_dynamics():
    package = Path(torchwfa.__file__).parent
    readers = {
        path.name for path in package.rglob("*.py") if "._dynamics" in path.read_text(encoding="utf-8")
    }
    assert readers == {"agent.py", "controller.py"}


@pytest.mark.skipif(not RELEASED.exists(), reason="the record of the releases is not beside the project")
def test_what_each_release_offered_and_stored_still_works():
    done = subprocess.run([sys.executable, RELEASED], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
