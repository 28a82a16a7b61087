"""Checks Python and the libraries against the installed package's bounds, and writes the commands that fix them."""

import json
import platform
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Literal
from urllib.parse import urlparse
from urllib.request import url2pathname

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion

from fastgrpo.core import hardware

_SHOWN = ("transformers", "trl", "peft", "reasoning-gym", "bitsandbytes", "unsloth", "vllm")


@dataclass(frozen=True)
class Finding:
    """The result of one check. A warning costs speed or may stop a large run, and a problem stops training."""

    status: Literal["ok", "warning", "problem"]
    subject: str
    detail: str
    fixes: tuple[str, ...] = ()  # shell commands, to run in order

    def __str__(self) -> str:
        lines = [f"{self.status:8} {self.subject:12} {self.detail}"]
        return "\n".join(lines + [f"{'':21} $ {command}" for command in self.fixes])


def pip(action: Literal["install", "uninstall"], *arguments: str) -> str:
    """Return a pip command for this very environment, which may not be the one on PATH."""
    if hardware.is_installed("pip"):
        return shlex.join([sys.executable, "-m", "pip", action, *arguments])
    return shlex.join(["uv", "pip", action, "--python", sys.executable, *arguments])


def own_source() -> str:
    """Return where fastgrpo was installed from. It is on no index, so its name alone would not install it."""
    try:
        origin = json.loads(metadata.distribution("fastgrpo").read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        return "."
    if "vcs_info" in origin:
        return f"{origin['vcs_info']['vcs']}+{origin['url']}"
    address = urlparse(origin["url"])
    return url2pathname(address.path) if address.scheme == "file" else origin["url"]


def requirements(extra: str = "") -> dict[str, Requirement]:
    """Return what fastgrpo always needs, or what `extra` adds, by name."""
    try:
        declared = [Requirement(line) for line in metadata.requires("fastgrpo") or ()]
    except metadata.PackageNotFoundError:
        return {}
    if extra:
        declared = [each for each in declared if not _applies(each, "")]
    return {each.name: each for each in declared if _applies(each, extra)}


def _applies(requirement: Requirement, extra: str) -> bool:
    return requirement.marker is None or requirement.marker.evaluate({"extra": extra})


def bounded(name: str) -> str:
    """Return the name with our bounds, as pip takes it."""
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
    """Check each library's version. Those of the gpu extra may be absent, but not of another version."""
    needed = requirements()
    good = {}
    for name, requirement in (needed | requirements("gpu")).items():
        version = installed_version(name)
        if version and _is_within(version, requirement.specifier):
            good[name] = version
        elif version or name in needed:
            state = f"is {version}" if version else "is missing"
            detail = f"{name} {state}, but fastgrpo needs {requirement.specifier}."
            yield Finding("problem", "libraries", detail, (pip("install", bounded(name)),))
    shown = [f"{name} {good[name]}" for name in _SHOWN if name in good]
    if shown:
        yield Finding("ok", "libraries", ", ".join(shown))


def _is_within(version: str, bounds: SpecifierSet) -> bool:
    try:
        return bounds.contains(version, prereleases=True)
    except InvalidVersion:
        return False
