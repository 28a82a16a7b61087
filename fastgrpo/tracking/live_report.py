"""The monitor that keeps report.html current while a run goes on."""

import logging
from collections.abc import Mapping, Sequence
from time import monotonic

from fastgrpo.core.records import Group, Metrics
from fastgrpo.evaluation.report import write_report
from fastgrpo.runs import RunFolder
from fastgrpo.tracking.monitors import Monitor

log = logging.getLogger(__name__)

_SHARE = 0.01  # of the run's time, at most, goes into the page
_MIN_SECONDS = 2.0
_SETTLED_SECONDS = 60.0  # between two pages of a long run, since Google Drive keeps each old one in its trash


class LiveReport(Monitor):
    """Rewrites the page as steps and validations arrive: often at first, and less often as the run grows."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._began = monotonic()
        self._due = self._began
        self._has_warned = False

    def begin(self, step: int) -> None:
        self.write()
        self._due = monotonic()  # the first page also loads the templates, so it overstates the cost

    def log_step(self, step: int, metrics: Metrics, groups: Sequence[Group] = ()) -> None:
        self._write_if_due()

    def log_validation(self, step: int, tasks: Mapping[str, Metrics]) -> None:
        self._write_if_due()

    def write(self, *, is_running: bool = True) -> None:
        """Write the page now. A failure is only a warning, and only once."""
        try:
            write_report([self._folder], self._folder.report, running=[self._folder] if is_running else [])
        except Exception as error:
            if not self._has_warned:
                log.warning("Could not update %s: %s", self._folder.report, error)
            self._has_warned = True

    def _write_if_due(self) -> None:
        started = monotonic()
        if started < self._due:
            return
        self.write()
        ended = monotonic()
        pause_for_age = min((ended - self._began) * _SHARE, _SETTLED_SECONDS)
        self._due = ended + max(_MIN_SECONDS, pause_for_age, (ended - started) / _SHARE)
