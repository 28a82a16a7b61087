"""A peer's side of a race: stock TRL, or with `--unsloth` plain Unsloth and vLLM.

Its problems, rewards and validation come from the referee, at the other end of a pipe.
"""

import sys
import time
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.peer import load_stock, load_unsloth, make_trainer


def main(referee: Connection, with_unsloth: bool) -> None:
    if with_unsloth:
        import unsloth  # noqa: F401  # it patches transformers, and must come first
    import torch
    from transformers import TrainerCallback, set_seed

    orders = referee.recv()
    settings = orders["settings"]
    set_seed(settings["seed"])
    name, rank, alpha, targets = orders["model"]
    if with_unsloth:
        rows = settings["steps_per_generation"] * settings["per_device_train_batch_size"]
        model, tokenizer = load_unsloth(name, rank, alpha, targets, rows)
    else:
        model, tokenizer = load_stock(name, rank, alpha, targets)

    def ask(*request: Any) -> Any:
        referee.send(request)
        return referee.recv()

    def reward(number: list[int], completion_ids: list[list[int]], **_: Any) -> list[float]:
        return ask("rewards", number, completion_ids)

    class Clock(TrainerCallback):
        seconds = 0.0

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self._started = time.perf_counter()

        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            if state.global_step > orders["untimed_steps"]:
                self.seconds += time.perf_counter() - self._started
            if state.global_step % orders["every"] == 0:
                model.save_pretrained(args.output_dir)
                ask("validate", state.global_step, self.seconds)

    columns = {"prompt": orders["prompts"], "number": list(range(len(orders["prompts"])))}
    make_trainer(model, tokenizer, columns, reward, Clock(), orders["stops"], **settings).train()


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), "--unsloth" in sys.argv)
