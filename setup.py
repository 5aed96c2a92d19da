"""Lists the packages. All other metadata is in pyproject.toml.

`codegen`, `kernels` and `templates` are other projects' names on PyPI, so those top-level folders are installed inside
`nox`. The symlinks of the same names in `nox/` serve a plain checkout only: the build does not depend on them.
"""

from setuptools import find_namespace_packages, setup

GRAFTED = ("codegen", "kernels", "templates")


def packages_under(folder: str, name: str) -> set[str]:
    """The package `name`, which lies in `folder`, and every folder below it, with or without Python files."""
    return {name, *(f"{name}.{child}" for child in find_namespace_packages(folder, exclude=["*__pycache__"]))}


packages = packages_under("nox", "nox").union(*(packages_under(folder, f"nox.{folder}") for folder in GRAFTED))

setup(
    packages=sorted(packages),
    package_dir={"nox": "nox", **{f"nox.{folder}": folder for folder in GRAFTED}},
    package_data={"": ["*.j2", "*.h", "py.typed"]},
    include_package_data=False,
)
