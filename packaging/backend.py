"""The build backend: meson-python, with compilers for the GPU from PyPI, and a tag for CPython 3.10."""

import os
import subprocess
import sys
from importlib import metadata

import mesonpy  # type: ignore[import-not-found, unused-ignore]

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

OLDEST_PYTHON = "cp310"
WITHOUT_CUDA = "-Dcuda=disabled"

Settings = dict[str, str | list[str]] | None

get_requires_for_build_sdist = mesonpy.get_requires_for_build_sdist


def setup_arguments(config_settings: Settings) -> list[str]:
    arguments = (config_settings or {}).get("setup-args", [])
    return [arguments] if isinstance(arguments, str) else arguments


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    requirements: list[str] = mesonpy.get_requires_for_build_wheel(config_settings)
    if WITHOUT_CUDA not in setup_arguments(config_settings):
        with open("pyproject.toml", "rb") as project:
            requirements += tomllib.load(project)["dependency-groups"]["cuda"]
    return requirements


def put_nvcc_on_path() -> None:
    """pip does not. Without build isolation it may be absent, and then the system's serves."""
    for package in metadata.distributions(name="nvidia-cuda-nvcc"):
        for file in package.files or ():
            if file.name == "nvcc":
                os.environ["PATH"] = f"{os.path.dirname(file.locate())}:{os.environ['PATH']}"
                return


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    settings = {**(config_settings or {}), "setup-args": [*setup_arguments(config_settings), WITHOUT_CUDA]}
    return str(mesonpy.build_sdist(sdist_directory, settings))


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    put_nvcc_on_path()
    built = os.path.join(wheel_directory, mesonpy.build_wheel(wheel_directory, config_settings))
    # meson-python names the interpreter that ran it, though the module keeps to an older one's stable ABI.
    retag = (sys.executable, "-m", "wheel", "tags", "--remove", "--python-tag", OLDEST_PYTHON, built)
    return subprocess.run(retag, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
