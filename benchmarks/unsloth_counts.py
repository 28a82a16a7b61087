"""Counts the passes and tokens of each phase, for fastgrpo and for plain Unsloth, on rollouts of recorded lengths.

    .venv-gpu/bin/python -m benchmarks.unsloth_counts

Both run through the tests' CPU rig, on a tiny model whose sampler is made to write completions of those lengths.
A completion's reward is its place in its group, so every row has signal and none can be skipped.
"""

import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import chdir, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from string import ascii_letters
from tempfile import TemporaryDirectory
from typing import Any

import typer
from tabulate import tabulate

from fastgrpo import backends
from fastgrpo.config import Config, load_config
from fastgrpo.config.schema import ModelConfig
from fastgrpo.core import console
from fastgrpo.core.records import Group, Problem, Prompt, Score, Tokens
from fastgrpo.core.textfiles import read_records
from fastgrpo.rollouts.prompts import Renderer
from fastgrpo.rollouts.queue import RolloutQueue
from fastgrpo.rollouts.worker import RolloutWorker
from tests.gpu_stack import rig

_TRACE = Path(__file__).parent / "data" / "gsm8k_lengths.jsonl"
_PHASES = (
    "rollout: passes",
    "rollout: prefill",
    "rollout: decode",
    "old or reference log-probs",
    "update",
    "self-checks",
)


@dataclass(frozen=True)
class Recorded:
    prompt: Prompt
    completions: list[Tokens]


@dataclass(frozen=True)
class Replay:
    """The trace as a source of problems, and as their scorer."""

    problems: Iterator[Problem]

    def next_problem(self) -> Problem:
        return next(self.problems)

    def observe(self, groups: Sequence[Group]) -> dict[str, dict[str, float]]:
        return {}

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Do nothing: a count is never resumed."""

    def score(self, groups: Sequence[Group], trainer_state: Any) -> list[Group]:
        return [g.with_values("score", [Score(reward=at) for at in range(len(g.trajectories))]) for g in groups]


def read_trace(renderer: Renderer, tokenizer: Any) -> list[Recorded]:
    """Make up texts of the recorded lengths, at a token a letter. A group's completions differ in their first."""
    rng = random.Random(0)
    letters = tokenizer.encode(ascii_letters)
    trace = []
    for line in read_records(_TRACE):
        question = "".join(rng.choices(ascii_letters, k=line["question"]))
        completions = []
        for first, length in zip(letters, line["completions"], strict=False):
            completions.append((first, *rng.choices(letters, k=length - 2), tokenizer.eos_token_id))
        trace.append(Recorded(renderer.render(Problem("trace", question, None)), completions))
    return trace


def replay_and_count(model: Any, trace: list[Recorded], without_gradient: list[str]) -> Counter[str]:
    """A live count. Passes without a gradient go to the last phase in `without_gradient`."""
    import torch

    counts: Counter[str] = Counter()
    runner = model.vllm_engine.llm_engine.model_executor.driver_worker.model_runner
    unstarted = {group.prompt.ids: iter(group.completions) for group in trace}
    rows = [group.prompt.ids + completion for group in trace for completion in group.completions]
    scripts: dict[str, Tokens] = {}

    def script_for(ids: Tokens) -> Tokens:
        """Return what is left to write. A carried row's prompt holds what it wrote earlier."""
        if ids in unstarted:
            return next(unstarted[ids])
        return next(row[len(ids) :] for row in rows if row[: len(ids)] == ids)

    def dictate(_: Any, arguments: Any, named: dict[str, Any]) -> None:
        for row, name in enumerate(runner.input_batch.req_ids):
            request = runner.requests[name]
            if name not in scripts:
                scripts[name] = script_for(tuple(request.prompt_token_ids))
            named["logits"][row, scripts[name][len(request.output_token_ids)]] = 1e4
            if request.output_token_ids:  # this row's one token was no part of a prompt
                counts.update({"rollout: decode": 1, "rollout: prefill": -1})

    def count_rollout(_: Any, inputs: Any) -> None:
        counts.update({"rollout: passes": 1, "rollout: prefill": inputs[0].numel()})

    def count_training(_: Any, inputs: Any) -> None:
        counts["update" if torch.is_grad_enabled() else without_gradient[-1]] += inputs[0].numel()

    runner.sampler.register_forward_pre_hook(dictate, with_kwargs=True)
    runner.get_model().model.embed_tokens.register_forward_pre_hook(count_rollout)
    model.get_input_embeddings().register_forward_pre_hook(count_training)
    return counts


def count_ours(config: Config, tokenizer: Any, renderer: Renderer, trace: list[Recorded]) -> Counter[str]:
    from fastgrpo.training.batches import RolloutBatches

    with closing(backends.load_backend(config, tokenizer, trainable=True)) as backend, TemporaryDirectory() as folder:
        from fastgrpo.training.trainer import GRPOTrainer

        learner = GRPOTrainer(config, backend, Path(folder)).learner
        counts = replay_and_count(backend.model, trace, ["old or reference log-probs"])
        replay = Replay(group.prompt.problem for group in trace)
        batches = RolloutBatches(config, RolloutQueue(config, replay, RolloutWorker(renderer, backend, replay)))
        for step in range(1, config.train.steps + 1):
            learner.compute_gradient(batches.next(step))
    return counts


def count_plain(config: Config, renderer: Renderer, trace: list[Recorded], steps_per_generation: int) -> Counter[str]:
    import trl
    from datasets import Dataset
    from unsloth import FastLanguageModel

    rollout, rank = config.rollout, config.lora.rank
    rows = rollout.prompts_per_step * rollout.num_generations
    model, tokenizer = FastLanguageModel.from_pretrained(
        config.model.name,
        max_seq_length=config.model.max_seq_length,
        fast_inference=True,
        max_lora_rank=rank,
        max_num_seqs=steps_per_generation * rows,  # left to itself, Unsloth may give vLLM too few slots
    )
    model = FastLanguageModel.get_peft_model(model, r=rank, use_gradient_checkpointing=False)
    phases = ["old or reference log-probs"]
    counts = replay_and_count(model, trace, phases)

    class Trainer(trl.GRPOTrainer):
        def compute_loss(self, *arguments: Any, **named: Any) -> Any:
            phases.append("self-checks")  # Unsloth verifies its packing whenever a batch is the largest yet
            loss = super().compute_loss(*arguments, **named)
            phases.pop()
            return loss

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [at % rollout.num_generations for at in range(len(completions))]

    arguments = trl.GRPOConfig(
        output_dir="plain",
        max_steps=config.train.steps,
        num_generations=rollout.num_generations,
        max_completion_length=rollout.max_tokens,
        shuffle_dataset=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        # Its best: one packed batch a step, and no pass for a reference or a correction.
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=1,
        steps_per_generation=steps_per_generation,
        loss_type="grpo",
        beta=0.0,
        vllm_importance_sampling_correction=False,
    )
    data = Dataset.from_list([{"prompt": renderer.text(group.prompt.problem)} for group in trace])
    Trainer(model, [reward], arguments, data, processing_class=tokenizer).train()
    return counts


def tiny_twin(folder: Path) -> Config:
    """The gpu recipe, on a tiny model: a real one takes too long."""
    from fastgrpo.backends.base import MICRO_BATCH_TOKENS
    from tests.tiny import make_model

    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    make_model(folder, "llama", num_hidden_layers=1, intermediate_size=64, **heads)
    # The rig's tensors are on the CPU, whose micro-batches are smaller.
    settings = {"model.name": str(folder), "train.micro_batch_tokens": MICRO_BATCH_TOKENS["cuda"]}
    return load_config("gpu", None, settings | {"prompt.style": "none", "prompt.system": ""})


def main() -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with TemporaryDirectory() as scratch, console.stdout_to_stderr():
        rig.install("t4", Path(scratch))
        backends.import_libraries(ModelConfig(name="any", backend="unsloth", load_in_4bit=True))
        config = tiny_twin(Path(scratch, "model"))
        tokenizer = backends.load_tokenizer(config.model)
        renderer = Renderer(config, tokenizer)
        trace = read_trace(renderer, tokenizer.pretrained)
        config = config.updated("train", steps=len(trace) // config.rollout.prompts_per_step)
        step_rows = config.rollout.prompts_per_step * config.rollout.num_generations
        with chdir(scratch):  # Unsloth's trainer writes a folder wherever it runs
            columns = {"fastgrpo": count_ours(config, tokenizer, renderer, trace)}
            slots = [config.rollout.engine_slots(1)]
            for steps in (1, 1 + config.rollout.batches_ahead):
                columns[f"Unsloth, steps_per_generation={steps}"] = count_plain(config, renderer, trace, steps)
                slots.append(steps * step_rows)
    lengths = [len(completion) for group in trace for completion in group.completions]
    rows = [[phase, *(f"{counts[phase]:,}" for counts in columns.values())] for phase in _PHASES]
    offered = [counts["rollout: passes"] * count for counts, count in zip(columns.values(), slots, strict=True)]
    rows += [["slots", *map(str, slots)], ["slots in use", *(f"{sum(lengths) / each:.0%}" for each in offered)]]
    print(tabulate(rows, ["passes, or tokens forwarded", *columns], disable_numparse=True))
    sizes = f"{min(lengths)} to {max(lengths)} tokens, {fmean(lengths):.0f} on average"
    print(f"\n{config.train.steps} steps; {len(lengths)} completions of {sizes}.")


if __name__ == "__main__":
    typer.run(main)
