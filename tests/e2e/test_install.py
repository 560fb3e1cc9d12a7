"""The package as users install it: outside the checkout, without any extra."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import venv

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.command import ROOT
from tests.support.lmdeploy_envs import USUAL_RELEASES, each_release, release_folder

pytestmark = pytest.mark.extras

BASE_INSTALL_LIMIT_BYTES = 175e6
#: What we share with lmdeploy 0.4, as it was installed in its day.
USERS_PACKAGES = (
    "numpy==1.26.3 huggingface_hub==0.22.2 tokenizers==0.15.2 pynvml==11.5.0 jinja2==3.1.3 psutil==5.9.8 "
    "pyyaml==6.0.1 rich==13.7.1"
)
HAS_READER = "from profile_generation.client.transport import inbox; print(bool(inbox.compiled))"
SWEEP = ["m", "--backend", "simulated", "-c", "2", "-pt", "4", "-ct", "4"]


def run(*command, cwd, check=True):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=env, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


@pytest.mark.timeout(900)
def test_a_wheel_and_a_git_install_run_without_torch(tmp_path, monkeypatch):
    source, home = tmp_path / "source", tmp_path / "env"
    shutil.copytree(
        ROOT / "profile_generation",
        source / "profile_generation",
        ignore=shutil.ignore_patterns("__pycache__", "*.so"),
    )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "x"],
    ):
        run("git", *words, cwd=source)
    venv.create(home, symlinks=True)
    pip, program = (
        [sys.executable, "-m", "pip", "--python", home / "bin/python"],
        home / "bin/profile-generation",
    )

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    run(*pip, "install", "--no-compile", next(tmp_path.glob("*.whl")), cwd=tmp_path)
    files = [path for path in (home / "lib").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < BASE_INSTALL_LIMIT_BYTES
    assert not list(home.glob("lib/*/site-packages/torch"))
    assert list(home.glob("lib/*/site-packages/profile_generation/py.typed"))
    run(program, *SWEEP, "--out", "wheel", cwd=tmp_path)
    assert (tmp_path / "wheel/report.html").exists()
    rows = "import profile_generation as p; print(len(p.load_run('wheel').points[0].chunks()['tokens']))"
    assert run(home / "bin/python", "-c", rows, cwd=tmp_path).stdout == "24\n"  # without pandas or polars
    missing = run(program, "m", cwd=tmp_path, check=False)
    assert missing.returncode == 2 and "install 'transformers>=" in missing.stderr

    assert run(home / "bin/python", "-c", HAS_READER, cwd=tmp_path).stdout == "True\n"

    monkeypatch.setenv("CC", "no-such-compiler")
    run(*pip, "install", "--force-reinstall", "--no-deps", f"git+{source.as_uri()}", cwd=tmp_path)
    run(home / "bin/python", "-m", "profile_generation", *SWEEP, "--out", "git", cwd=tmp_path)
    assert (tmp_path / "git/results.csv").exists()
    assert run(home / "bin/python", "-c", HAS_READER, cwd=tmp_path).stdout == "False\n"


def versions_in(home):
    found = importlib.metadata.distributions(path=[*map(str, home.glob("lib/*/site-packages"))])
    return {canonicalize_name(each.name): each.version for each in found}


@pytest.fixture(scope="module")
def beside_old_packages(tmp_path_factory):
    """An environment's folder and its versions from before we were installed in it."""
    home = tmp_path_factory.mktemp("old")
    venv.create(home, symlinks=True)
    install = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-compile"]
    run(*install, *USERS_PACKAGES.split(), cwd=home)
    before = versions_in(home)
    run(*install, ROOT, cwd=home)
    return home, before


def test_installing_moves_no_package_and_works_on_the_old_ones(beside_old_packages, tmp_path):
    home, before = beside_old_packages
    assert before["numpy"] == "1.26.3" and before.items() <= versions_in(home).items()
    program = home / "bin/profile-generation"
    run(program, *SWEEP, "--repeat", 2, "--out", "run", cwd=tmp_path)
    assert "no detectable change" in run(program, "compare", "run", "run", cwd=tmp_path).stdout


@pytest.mark.parametrize("version", each_release(USUAL_RELEASES))
def test_what_we_install_meets_lmdeploys_pins(beside_old_packages, version):
    (lmdeploy,) = importlib.metadata.distributions(path=[str(release_folder(version))])
    installed = versions_in(beside_old_packages[0])
    pins = [pin for pin in map(Requirement, lmdeploy.requires) if "extra" not in str(pin.marker)]
    shared = {pin: installed[name] for pin in pins if (name := canonicalize_name(pin.name)) in installed}
    assert "1.26.3" in shared.values()
    assert [str(pin) for pin, found in shared.items() if found not in pin.specifier] == []
