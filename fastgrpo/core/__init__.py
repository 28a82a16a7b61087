"""What every other package uses: records, errors, seeds, files, the console, the hardware and ranks."""

from fastgrpo.core.errors import DivergedError, RunError, UserError, suggest
from fastgrpo.core.seeds import derive_seed

__all__ = ["DivergedError", "RunError", "UserError", "derive_seed", "suggest"]
