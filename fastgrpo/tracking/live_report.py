"""The monitor that keeps report.html current while a run goes on."""

from dataclasses import dataclass

from fastgrpo.evaluation.report import write_report
from fastgrpo.runs import RunFolder
from fastgrpo.tracking.monitors import Monitor


@dataclass
class LiveReport(Monitor):
    folder: RunFolder

    def log_checkpoint(self, step: int) -> None:
        write_report([self.folder], self.folder.report)
