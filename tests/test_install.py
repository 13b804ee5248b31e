"""Installs Sendbook without extras in a fresh virtual environment, away from the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
PACKAGE_PATHS = frozendict({"app": "", "commands": "commands", "ledger": "ledger", "projections": "projections"})
"""The path within the installed package of each source directory."""


def run_command(*command, cwd):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture
def source(tmp_path):
    """Return a copy of the working tree, so that uncommitted changes are tested and the build writes nothing to it."""
    copy_root = tmp_path / "source"
    for directory in PACKAGE_PATHS:
        shutil.copytree(ROOT / directory, copy_root / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, copy_root)
    return copy_root


def build_wheel(source):
    run_command(sys.executable, "-m", "build", "--outdir", "dist", cwd=source)
    return next(source.glob("dist/*.whl"))


def create_git_url(source):
    run_command("git", "init", cwd=source)
    run_command("git", "add", ".", cwd=source)
    run_command("git", "-c", "user.name=Test", "-c", "user.email=test@example.test", "commit", "-m", "Test", cwd=source)
    return f"git+{source.as_uri()}"


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("build_package", [build_wheel, create_git_url])
def test_fresh_install_has_every_file_runs_demo_and_passes_type_check(build_package, source, tmp_path):
    expected_files = {
        package_path / file
        for directory, package_path in PACKAGE_PATHS.items()
        for file in list_files(source / directory)
    }
    run_command(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run_command("venv/bin/pip", "install", build_package(source), cwd=tmp_path)
    shutil.rmtree(source)
    [installed] = tmp_path.glob("venv/lib/*/site-packages/sendbook")
    assert expected_files - list_files(installed) == set()
    report = json.loads(run_command("venv/bin/sendbook", "demo", "--json", cwd=tmp_path))
    totals = [report[name] for name in ("recorded", "duplicates", "acknowledged", "sink_ids", "dead_letters")]
    assert totals == [4, 1, 3, 3, 1]
    assert "serve" in run_command("venv/bin/sendbook", "--help", cwd=tmp_path)
    serve_command = ["venv/bin/sendbook", "demo", "--serve"]
    process = subprocess.run(serve_command, cwd=tmp_path, capture_output=True, timeout=600)
    [error_line] = process.stderr.splitlines()
    assert b'pip install ".[server]"' in error_line
    shutil.copy(ROOT / "tests" / "typed_program.py", tmp_path)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", "venv/bin/python"]
    run_command(*mypy, "typed_program.py", cwd=tmp_path)
