"""What each rank does for test_loss_settings.py. Usage: torchrun ... -m tests.compat.loss_ranks EXPERTS FOLDER"""

import random
import sys
from pathlib import Path
from unittest.mock import patch

import trl

from tests.compat.test_against_trl import ADAPTIVE, OFF_POLICY, WHOLE, compare_change

if __name__ == "__main__":
    change = ADAPTIVE | {"entropy_target": 9.0, "top_entropy_quantile": 0.5, "router_aux_loss_coef": None}
    change |= {"sync_ref_model": True, "ref_model_sync_steps": 2}
    common = OFF_POLICY | WHOLE | {"loss_type": "vespo", "router_aux_loss_coef": 0.0, "beta": 1.0}
    common |= {"per_device_train_batch_size": 3, "max_steps": 5, "mask_truncated_completions": True}
    with (  # the two shuffle with different random numbers
        patch.object(trl.trainer.grpo_trainer, "shuffle_sequence_dict", lambda rows: rows),
        patch.object(random.Random, "shuffle", lambda *_: None),
    ):
        compare_change(Path(sys.argv[1]), Path(sys.argv[2]), change, common)
