"""The model card: what was trained, how, and what it measured."""

import json
import logging
import re
from pathlib import Path

from safetensors import safe_open

from fastgrpo.config import Config, yaml_files
from fastgrpo.core import manifest
from fastgrpo.core.public import without_paths
from fastgrpo.core.secrets import redacted
from fastgrpo.core.textfiles import write_text
from fastgrpo.evaluation.results import EvalResult, TaskResult
from fastgrpo.runs import Weights

log = logging.getLogger(__name__)


def model_card(config: Config, repo: str, steps: int, evaluation: EvalResult | None, run: Path) -> str:
    """Return the README.md of a Hub repository. `run` is the folder that holds the weights."""
    tasks = evaluation.tasks if evaluation else {}
    base = without_paths(config.model.name)
    if Path(base).is_absolute():
        base = f"./{Path(base).name}"
    is_local = base.startswith("./")
    is_whole = config.model.full_finetuning
    metadata: dict[str, object] = {} if is_local else {"base_model": base}  # the Hub refuses a path here
    metadata["library_name"] = "transformers" if is_whole else "peft"
    metadata["pipeline_tag"] = "text-generation"
    metadata["tags"] = sorted({"fastgrpo", "grpo", config.train.algorithm})
    step = Weights(run).step
    kept = "" if step in (None, steps) else f"These are the weights of step {step}, which did best in validation. "
    blocks = [
        f"---\n{yaml_files.dump(metadata)}---",
        f"# {_escape(repo.rpartition('/')[2])}",
        f"{'A full fine-tune of' if is_whole else 'A LoRA adapter for'} {_escape(base)}, trained on "
        f"{_escape(config.task.title)} with fastgrpo: {_training(config, steps)}. {kept}"
        "`config.yaml` holds every setting, the prompt's included, and `metrics.jsonl` every step.",
    ]
    if is_local and not is_whole:
        blocks.append(f"The base model is not on the Hub. Put it at {_escape(base)}.")
    blocks += [f"```python\n{_loading_code(run, base, repo)}\n```", "## Evaluation"]
    blocks += [_task_block(name, task) for name, task in tasks.items()]
    blocks.append(_method(config) if tasks else "This run was not evaluated.")
    return manifest.sign(redacted("\n\n".join(blocks)) + "\n\n", ".md")


def _training(config: Config, steps: int) -> str:
    """Say what taught the model, so that no one takes another method's gain for GRPO's."""
    rollout = config.rollout
    phases = ["an earlier adapter, whose gain the figures below include"] if config.model.adapter else []
    if config.warm_start.steps:
        phases.append(f"a warm start of {config.warm_start.steps} supervised steps on worked examples")
    if steps:
        method = "on-policy distillation" if config.teacher.alone else config.train.algorithm
        batches = f"on batches of {rollout.prompts_per_step} prompts with {rollout.num_generations} samples each"
        teacher_name = _escape(Path(config.teacher.model or "").name)
        teacher = f", with {teacher_name} as a teacher" if config.teacher.distils else ""
        hints = ", with hints from worked solutions" if rollout.hints else ""
        phases.append(f"{steps} steps of {method}, {batches}{teacher}{hints}")
    return ", then ".join(phases)


def save_card(path: Path, card: str) -> None:
    """Write the card to `path`, unless the file there is one that a user wrote or edited."""
    if not path.exists() or manifest.is_replaceable(path):
        write_text(path, card)
    else:
        log.warning("%s is yours, so it is neither replaced by the model card nor pushed.", path)


def _loading_code(run: Path, base: str, repo: str) -> str:
    library, loader = "transformers", "AutoModelForCausalLM"
    if Weights(run).is_adapter:
        library, loader = "peft", "AutoPeftModelForCausalLM"
        with safe_open(run / "adapter_model.safetensors", "numpy") as file:
            names = file.keys()
        # PEFT's Auto class would take the text class, in which these tensors match nothing.
        if any(".language_model." in name or ".text_model." in name for name in names):
            return (
                "from peft import PeftModel\nfrom transformers import AutoModelForImageTextToText\n\n"
                f"base = AutoModelForImageTextToText.from_pretrained({json.dumps(base)})\n"
                f'model = PeftModel.from_pretrained(base, "{repo}")'
            )
    return f'from {library} import {loader}\n\nmodel = {loader}.from_pretrained("{repo}")'


def _task_block(name: str, task: TaskResult) -> str:
    heading = f"**{_escape(name)}**, {task.n} held-out problems."
    if task.training_overlap:
        heading += f" The run trained on {task.training_overlap} of them."
    rows = [f"| {_escape(label.value)} | {' | '.join(map(str, cells))} |" for label, *cells in task.table().rows]
    header = [f"| | {' | '.join(task.columns)} |", "|---|" + "--:|" * len(task.columns)]
    return "\n".join([heading, "", *header, *rows])


def _method(config: Config) -> str:
    text = (
        "Base and trained answered the same problems. Brackets hold 95% intervals, and gains in a rate are in points. "
        "Skill counts a right answer in any layout. Strict accuracy, where it is listed, also needs the run's layout "
        f"and at most {config.rollout.max_tokens} tokens, so its gain includes format."
    )
    if config.warm_start.steps:
        text += " Warm is the model after the warm start; the later steps added only the gain over warm."
    return text


def _escape(text: str) -> str:
    """Keep a user's text from becoming Markdown or HTML. An underscore inside a word is safe."""
    return re.sub(r"[\\`*\[\]<>|&#!~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
