import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("autoremat", "kernels", "passes", "planner")


def test_a_wheel_has_every_file_and_runs_the_quickstart_elsewhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in PACKAGES:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {
        Path(folder, name).relative_to(source)
        for folder, _, names in os.walk(source / "autoremat", followlinks=True)
        for name in names
        if not name.endswith(".md")
    }
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--no-index", "-q", "--target", site, source], check=True)
    assert {path for path in expected if not (site / path).is_file()} == set()

    example = str(ROOT / "examples/quickstart.py")
    script = f"import runpy, autoremat; print(autoremat.__file__); runpy.run_path({example!r})"
    environment = os.environ | {"PYTHONPATH": str(site)}
    run = subprocess.run(
        [sys.executable, "-c", script],
        cwd=site.parent,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith(str(site))
    assert "bit-identical" in run.stdout
