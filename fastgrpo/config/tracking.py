"""The `tracking` and `hub` sections: where a run reports to."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fastgrpo.config.fields import Section

_REPO_ID = re.compile(r"(?!.*(--|\.\.|\.git$))(\w([\w.-]*\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)


def _check_repo_id(name: str | None) -> str | None:
    if name is not None and not _REPO_ID.fullmatch(name):
        raise ValueError(f"should be NAME or OWNER/NAME, in letters, digits, '-', '_' and '.', not '{name}'")
    return name


class TrackingConfig(Section):
    tool: Literal["trackio", "wandb", "tensorboard"] | None = None
    """Where metrics and alerts go, besides the run folder. Each needs the extra of the same name."""
    project: str = Field(default="fastgrpo", min_length=1, max_length=128)
    """The tracker's project."""
    run_name: str | None = Field(default=None, min_length=1)
    """The run's name in the tracker. Unset: the run folder's name and a short id."""
    space: Annotated[str | None, AfterValidator(_check_repo_id)] = None
    """Trackio only: a Hugging Face Space, OWNER/NAME, that hosts the dashboard."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.space and self.tool in ("wandb", "tensorboard"):
            raise ValueError(f"space is Trackio's, and the tool is {self.tool}: set tracking.space=null")
        refused = re.search(r"[/\\#?%:]", self.project)
        if self.tool == "wandb" and refused:
            raise ValueError(f"W&B takes no '{refused[0]}' in a project's name: change tracking.project")
        return self


class HubConfig(Section):
    repo: Annotated[str | None, AfterValidator(_check_repo_id)] = None
    """The model repository on the Hugging Face Hub, NAME or OWNER/NAME. Unset: nothing is pushed."""
    private: bool = True
    """Create the repository as private, and refuse one that is public."""
    checkpoints: bool = False
    """Also push each checkpoint's weights, as it is saved."""
    rollouts: bool = False
    """Also push rollouts.jsonl and report.html, which quote the training data."""
