"""Python and the libraries, against the bounds that the installed package declares."""

import platform
import shlex
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion

from fastgrpo.doctor.findings import Finding, own_source, pip

_SHOWN = ("transformers", "trl", "peft", "reasoning-gym", "bitsandbytes", "unsloth", "vllm")


def requirements(extra: str = "") -> dict[str, Requirement]:
    """By name: what fastgrpo always needs, or what `extra` adds."""
    try:
        declared = [Requirement(line) for line in metadata.requires("fastgrpo") or ()]
    except metadata.PackageNotFoundError:
        return {}

    def applies(requirement: Requirement, extra: str) -> bool:
        return requirement.marker is None or requirement.marker.evaluate({"extra": extra})

    return {r.name: r for r in declared if applies(r, extra) and not (extra and applies(r, ""))}


def bounded(name: str) -> str:
    """The name with our bounds, as pip takes it."""
    requirement = (requirements() | requirements("gpu")).get(name)
    return f"{name}{requirement.specifier}" if requirement else name


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def check_python() -> Finding:
    version = platform.python_version()
    if installed_version("fastgrpo") is None:
        detail = f"{version}, but fastgrpo is not installed in it, so its libraries cannot be checked."
        return Finding("warning", "Python", detail, (pip("install", "--editable", "."),))
    bounds = SpecifierSet(metadata.metadata("fastgrpo")["Requires-Python"])
    if _is_within(version, bounds):
        return Finding("ok", "Python", version)
    fixes = (
        shlex.join(["uv", "venv", "--python", str(bounds), ".venv-fastgrpo"]),
        shlex.join(["uv", "pip", "install", "--python", ".venv-fastgrpo", own_source()]),
    )
    return Finding("problem", "Python", f"{version}, but fastgrpo needs {bounds}.", fixes)


def check_versions() -> Iterator[Finding]:
    """The gpu extra's libraries may be absent, but not of another version."""
    needed, good = requirements(), {}
    for name, requirement in (needed | requirements("gpu")).items():
        version = installed_version(name)
        if version and _is_within(version, requirement.specifier):
            good[name] = version
        elif version or name in needed:
            state = f"is {version}" if version else "is missing"
            detail = f"{name} {state}, but fastgrpo needs {requirement.specifier}."
            yield Finding("problem", "libraries", detail, (pip("install", bounded(name)),))
    if shown := [f"{name} {good[name]}" for name in _SHOWN if name in good]:
        yield Finding("ok", "libraries", ", ".join(shown))


def _is_within(version: str, bounds: SpecifierSet) -> bool:
    try:
        return bounds.contains(version, prereleases=True)
    except InvalidVersion:
        return False
