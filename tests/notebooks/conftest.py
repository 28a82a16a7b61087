from tests.doctor.machines import machine  # noqa: F401
