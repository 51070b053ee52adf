"""The installed package: its contents, its requirements, `shoal --version` and completion."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
SHOAL = Path(sys.executable).with_name("shoal")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_wheel_has_the_package_with_its_pages_and_types_and_nothing_else():
    shipped = {file.distribution_path for file in WheelBuilder(str(ROOT)).recurse_included_files()}
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert shipped == {str(path.relative_to(ROOT / "src")) for path in files}
    assert {"shoal/py.typed", "shoal/display/pages/templates/base.html"} <= shipped


def test_installing_keeps_the_releases_that_the_readme_names():
    extras = PROJECT["optional-dependencies"]
    wanted = map(Requirement, PROJECT["dependencies"] + extras["torch"] + extras["ray"])
    allowed = {requirement.name: requirement.specifier for requirement in wanted}
    readme = " ".join((ROOT / "README.md").read_text().split())
    for name, release in {"NumPy": "1.26", "torch": "2.6", "Ray": "2.52"}.items():
        assert release in allowed[name.lower()]
        assert f"{name} {release}" in readme


def test_the_version():
    version = PROJECT["version"]
    assert subprocess.check_output([SHOAL, "--version"], text=True) == f"shoal {version}\n"


def test_bash_completes_commands_and_flags():
    script = """
        eval "$(_SHOAL_COMPLETE=source_bash shoal)"
        for line in "shoal sim" "shoal run --max" "shoal nodes dr"; do
            COMP_WORDS=($line) COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _shoal_completion shoal
            echo $COMPREPLY
        done
    """
    env = os.environ | {"PATH": f"{SHOAL.parent}:{os.environ['PATH']}"}
    completed = subprocess.check_output(["bash", "-c", script], env=env, text=True)
    assert completed.split() == ["simulate", "--max-restarts", "drain"]
