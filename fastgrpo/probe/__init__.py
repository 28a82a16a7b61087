"""`fastgrpo probe`: samples as training would, tries the settings that might help, and gives the command to run."""

from fastgrpo.probe.run import Request, plan_probe, run_probe

__all__ = ["Request", "plan_probe", "run_probe"]
