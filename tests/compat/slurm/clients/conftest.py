"""Fixtures for the tests that run other projects' Slurm clients, unmodified, against shoal."""

import shutil
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _needs_packages(request):
    """Skip a test unless the distributions in its module's `PACKAGES` are installed."""
    for package in getattr(request.module, "PACKAGES", ()):
        try:
            version(package)
        except PackageNotFoundError:
            pytest.skip(f"needs {package}: pip install -e '.[test-long]'")


@pytest.fixture
def slurm(slurm):
    """The shell, with the files of `programs/` in its directory. None of them mentions shoal."""
    shutil.copytree(Path(__file__).with_name("programs"), slurm.directory, dirs_exist_ok=True)
    slurm.env["OMP_NUM_THREADS"] = "1"  # on a busy machine, torch's threads spin for each other
    slurm.env["XDG_CACHE_HOME"] = str(slurm.directory / "cache")
    del slurm.env["PYTHONPATH"]  # it has the stand-in for NVML, which Dask would take for real
    return slurm
