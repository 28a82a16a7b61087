"""transformers + PEFT, with every shared token computed once."""

import logging

# At import, bitsandbytes advises installing a CPU inference kernel that we never use.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
