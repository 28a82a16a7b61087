"""The progress bar. It leads with accuracy, because GRPO's loss is near 0 however well training goes."""

from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback

_FIELDS = {
    "accuracy": "accuracy {:.0%}",
    "reward": "reward {:.2f}",
    "signal": "signal {:.0%}",
    "tokens_per_second": "{:.0f} tokens/s",
    "level": "level {:.0f}",
}
_COUNTS = {"scorer_errors": "scorer errors", "skipped_prompts": "prompts too long", "skipped_steps": "steps skipped"}


class Progress(TrainerCallback):
    def __init__(self) -> None:
        self._bar: Any = None
        self._counts = dict.fromkeys(_COUNTS, 0)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        layout = "step {n}/{total} {bar} ETA {remaining}{postfix}"
        self._bar = tqdm(
            total=state.max_steps,
            initial=state.global_step,
            bar_format=layout,
            dynamic_ncols=True,
            disable=not state.is_world_process_zero,
        )

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        self._counts = {key: count + logs.get(key, 0) for key, count in self._counts.items()}
        if "signal" in logs:
            counts = {_COUNTS[key]: count for key, count in self._counts.items()}
            counts["problems skipped"] = sum(v for key, v in logs.items() if key.endswith("failed_problems"))
            fields = [form.format(logs[key]) for key, form in _FIELDS.items() if key in logs]
            fields += [f"{count:.0f} {label}" for label, count in counts.items() if count]
            self._bar.set_postfix_str(", ".join(fields), refresh=False)
        self._bar.update(state.global_step - self._bar.n)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
