"""The `tracking` and `hub` sections: where a run reports to."""

from fastgrpo.config.fields import Section


class TrackingConfig(Section):
    pass


class HubConfig(Section):
    pass
