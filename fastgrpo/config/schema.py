"""The config's keys, with their help. Keys without a default get theirs from configs/cpu.yaml or gpu.yaml."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from fastgrpo.config.fields import ONE_OR_MORE, Integer, Number, Section, Seed, Share, Urls
from fastgrpo.config.sources import Origin
from fastgrpo.config.task import TaskConfig
from fastgrpo.config.tracking import HubConfig, TrackingConfig
from fastgrpo.core import hardware, secrets

Decay = Annotated[Number, Field(ge=0, lt=1)]
AlgorithmName = Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo"]
RewardScaling = Literal["group", "batch", "none"]


class ModelConfig(Section):
    name: str = Field(min_length=1)
    """A model on the Hugging Face Hub, a local folder or a GGUF file."""
    adapter: str | None = None
    """A PEFT adapter's folder to start from, in place of a new adapter."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    full_finetuning: bool = False
    """Train every weight instead of an adapter. Portable backend only."""
    backend: Literal["auto", "unsloth", "portable"] = "auto"
    """auto takes Unsloth where it is installed and there is an NVIDIA GPU."""
    load_in_4bit: bool
    """Quantise the frozen weights with bitsandbytes."""
    dtype: Literal["auto", "float32", "bfloat16-mixed", "bfloat16", "float16"] = "auto"
    """auto takes the fastest that the device has units for. bfloat16-mixed is for a CPU; on a GPU it means auto."""
    max_seq_length: Integer = Field(default=1024, ge=2)
    """The most tokens in a prompt and its completion together."""
    image_size: Integer | None = Field(default=None, ge=16)
    """The pixels a side at which the model sees a picture, roughly. Unset: 512, or what a run of ours trained with."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory. Unset: when memory needs it."""
    attention: Literal["sdpa", "eager", "flash_attention_2"] = "sdpa"
    """Portable backend only. Prompts are shared between rows with sdpa alone."""
    liger: bool = False
    """Portable backend on a GPU only: use Liger's kernels."""
    vllm: bool = True
    """Unsloth only: sample with vLLM. With false, transformers samples, much more slowly."""
    standby: bool = True
    """Unsloth only: vLLM lends its cache memory to an update that needs it."""
    share_prompts: bool = False
    """Unsloth only: compute a group's prompt once in the update. The portable backend always does."""
    gpu_memory_utilization: Number = Field(default=0.7, gt=0, le=1)
    """Unsloth only: vLLM's share of the GPU. In standby, Unsloth chooses the share instead."""

    @property
    def cpu_dtype(self) -> str:
        """The `dtype` on this machine's CPU."""
        if self.dtype != "auto":
            return self.dtype
        # Only frozen, unquantised layers have bfloat16 products.
        gains = hardware.has_bfloat16_units() and not (self.full_finetuning or self.load_in_4bit)
        return "bfloat16-mixed" if gains else "float32"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.full_finetuning:
            return self
        refusal = "full_finetuning cannot run, because"
        if self.load_in_4bit:
            raise ValueError(f"{refusal} 4-bit weights cannot be trained: set model.load_in_4bit=false")
        if self.adapter is not None:
            raise ValueError(f"{refusal} it trains no adapter: unset model.adapter")
        if self.backend == "unsloth":
            raise ValueError(f"{refusal} Unsloth's vLLM engine follows adapters only: set model.backend=portable")
        return self


class LoraConfig(Section):
    rank: Integer = Field(ge=1)
    """The adapter's rank."""
    alpha: Number = Field(gt=0)
    """The adapter's output is scaled by alpha / rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Modules to adapt, or attention or vision. Unset: the text layers' linear modules, less routers and experts."""
    freeze_layers: Integer = Field(default=0, ge=0)
    """How many of the first layers get no adapter."""


class PromptConfig(Section):
    style: Literal["think", "answer", "none"]
    """think: reasoning, then the answer, each in tags. answer: the tagged answer alone. none: no tags."""
    system: str | None = None
    """Replaces the style's instructions. An empty text sends none."""
    role: Literal["system", "developer", "user"] = "system"
    """Who gives the instructions. With user, they stand before the question."""
    chat_template: bool = True
    """With false, prompts reach the model as plain text."""
    template_args: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as {enable_thinking: false}."""
    shots: Integer = Field(default=0, ge=0)
    """Worked examples before each question. They come from the training rows, and are then not trained on."""


class RolloutConfig(Section):
    prompts_per_step: Integer = Field(ge=1)
    """Problems per batch of rollouts."""
    num_generations: Integer = Field(default=8, ge=2)
    """Completions per problem: the group that each is compared with."""
    max_tokens: Integer = Field(ge=1)
    """The longest completion, or turn of an episode."""
    max_turns: Integer = Field(default=10, ge=1)
    """The most turns that the model gets in an episode."""
    episode_tokens: Integer | None = Field(default=None, ge=1)
    """The most tokens in an episode's turns and replies together. Unset: as many as model.max_seq_length leaves."""
    temperature: Number = Field(default=1.0, gt=0)
    """The only sampling setting: the model's own generation_config is ignored."""
    max_lag: Integer = Field(default=0, ge=0)
    """How many batches early a completion may begin, to keep the sampler full, or to sample while learning."""
    servers: Urls = Field(default_factory=list)
    """The URLs of `vllm serve` replicas, which then do all the sampling. Portable backend only."""
    server_timeout: Number = Field(default=60, gt=0)
    """Seconds of silence after which a replica counts as hung, and that a run waits when none is left."""
    steps_ahead: Integer = Field(default=1, ge=1)
    """Sample this many batches at once, each to its end. All but the first are learnt from off-policy."""
    oversample: Number = Field(default=1.0, ge=1, le=64)
    """Sample this many times prompts_per_step, and learn from the groups with signal first."""
    dynamic_sampling: Integer = Field(default=0, ge=0)
    """How many times a step may replace its groups without signal by new problems."""
    skip_no_signal: bool = False
    """On a finite task, leave a problem whose rewards were all equal out of the next few passes."""
    overlap: Integer = Field(default=1, ge=1)
    """For slow rewards: sample in this many parts, and score each while the next is sampled."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], ONE_OR_MORE] = Field(default_factory=list)
    """Texts that end a completion, besides the model's stop tokens and the style's closing tag."""
    hints: bool = False
    """Try a group in which nothing is right again, from part of the way through its worked solution."""

    @property
    def room_to_finish(self) -> int:
        """How many more tokens an evaluation gives a completion that `max_tokens` cut off."""
        return min(max(3 * self.max_tokens, 512), 4096)

    @property
    def prompts_drawn(self) -> int:
        """How many problems are sampled for a batch, before any refill."""
        return math.ceil(round(self.oversample * self.prompts_per_step, 6))  # 1.1 * 50 is a little over 55

    @property
    def batches_ahead(self) -> int:
        return max(self.max_lag, self.steps_ahead - 1)

    @property
    def prompts_in_flight(self) -> int:
        """How many groups vLLM decodes at once. With max_lag, two thirds wait for a slot, so that none stays empty."""
        drawn = (1 + self.batches_ahead) * self.prompts_drawn
        return max(self.prompts_drawn, math.ceil(drawn / 3)) if self.max_lag else drawn

    def engine_slots(self, ranks: int) -> int:
        return math.ceil(self.prompts_in_flight / ranks) * self.num_generations


class TrainConfig(Section):
    algorithm: AlgorithmName = "grpo"
    """A preset for the six keys that follow."""
    beta: Number | None = Field(default=None, ge=0)
    """The weight of the KL penalty against the starting policy."""
    epsilon: Number | None = Field(default=None, gt=0)
    """The ratio is clipped below at 1 - epsilon."""
    epsilon_high: Number | None = Field(default=None, gt=0)
    """The ratio is clipped above at 1 + epsilon_high; with cispo, at epsilon_high itself."""
    scale_rewards: RewardScaling | None = None
    """Divide advantages by the standard deviation of the group, of the batch, or not at all."""
    mask_truncated: bool | None = None
    """Leave completions that reached max_tokens out of the update."""
    updates_per_batch: Integer | None = Field(default=None, ge=1)
    """Optimiser steps on each batch of rollouts."""
    mask_void: bool = False
    """Leave out of the update any episode with a turn that holds neither a tool call nor an answer."""
    format_when_wrong: bool | None = None
    """Pay for the tags of any answer, even an instant or wrong one. Unset: only in a run that began so."""
    sampler_correction: bool | None = None
    """Weight each token by its probability in the trainer over the sampler's, up to 3. Unset: where they differ."""
    steps: Integer = Field(ge=0)
    """GRPO's optimiser steps. With 0, a warm start runs alone."""
    epochs: Number | None = Field(default=None, gt=0)
    """Passes over the training problems. When set, it decides the steps."""
    minutes: Number | None = Field(default=None, gt=0)
    """Fit the whole command into this time, evaluation included. Steps or epochs that you give are then a ceiling."""
    learning_rate: Number = Field(gt=0)
    """The peak of the schedule."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """What the learning rate does after warm-up."""
    warmup: Number = Field(default=0.1, ge=0)
    """Below 1, a share of the steps; from 1, a number of steps."""
    optimizer: Literal["adamw", "adamw_8bit"]
    """adamw_8bit needs bitsandbytes."""
    adam_betas: tuple[Decay, Decay] = (0.9, 0.99)
    """AdamW's two decay rates."""
    weight_decay: Number = Field(default=0.1, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: Number = Field(default=0.1, ge=0)
    """Gradients are clipped to this norm; 0 turns clipping off."""
    seed: Seed = 42
    """Seeds the adapter, the sampler and the choice of training problems."""
    save_every: Integer = Field(default=100, ge=0)
    """Steps between checkpoints; 0 turns these off."""
    save_minutes: Number = Field(default=10, ge=0)
    """Minutes between checkpoints; 0 turns these off."""
    keep_checkpoints: Integer = Field(default=2, ge=1)
    """How many of the newest checkpoints stay."""
    kl_every: Integer = Field(default=10, ge=0)
    """Without a KL penalty: steps between measurements of the KL; 0 turns them off."""
    micro_batch_tokens: Integer | None = Field(default=None, ge=1)
    """Tokens per forward pass. It changes memory and speed, never the gradient. Unset: by device."""
    shard: bool = False
    """Split the model's weights across the ranks with FSDP2. Portable backend only."""


class WarmStartConfig(Section):
    steps: Integer = Field(default=0, ge=0)
    """Steps of supervised training on worked examples, before GRPO."""
    batch_size: Integer = Field(default=8, ge=1)
    """Examples in a step."""
    learning_rate: Number = Field(gt=0)
    """The peak of its own schedule, which falls linearly to 0."""
    examples: Integer | None = Field(default=None, ge=1)
    """How many examples to collect and cycle through. Unset: new ones for every step, while the problems last."""
    source: Literal["auto", "solutions", "teacher"] = "auto"
    """Who writes the examples. auto takes a task's worked solutions where it has them, and else the teacher."""
    episodes: str | None = None
    """A file of recorded conversations, such as a run's rollouts.jsonl, to take the examples from instead."""


class TeacherConfig(Section):
    model: str | None = None
    """A model with the same tokenizer, or an adapter's folder, to learn from."""
    weight: Number = Field(default=1.0, ge=0)
    """Each token's advantage gains this times the teacher's log-prob less the student's. 0 turns that off."""
    alone: bool = False
    """Learn from the teacher alone. Rewards are then only logged."""

    @property
    def distils(self) -> bool:
        return bool(self.model and self.weight)


class EvalConfig(Section):
    size: Integer = Field(default=200, ge=0)
    """Held-out problems per task for the final figure; 0 turns all evaluation off."""
    every: Integer | None = Field(default=None, ge=0)
    """Steps between validations, which choose the best weights; 0 turns them off. Unset: by the run's length."""
    keep: Literal["auto", "best", "last"] = "auto"
    """The weights that a run ends with. auto takes the last, unless validation shows them clearly worse."""
    target: Share | None = None
    """End the run at the first validation that reaches this score, such as 0.8 or 80%, and keep those weights."""
    validation_size: Integer = Field(default=100, ge=1)
    """Problems per task for validation, apart from the final ones; never more than size."""
    suite: str | None = None
    """Other skills to check at the run's end, to see what was forgotten: a suite in eval/, or a YAML file."""
    suite_size: Integer | None = Field(default=None, ge=1)
    """Problems for each of its tasks. Unset: as the suite says."""
    samples: Integer = Field(default=1, ge=1)
    """Completions per problem; more than one adds pass@k."""
    temperature: Number | None = Field(default=None, ge=0)
    """0 is greedy. Unset: greedy for one sample, rollout.temperature for more."""
    top_p: Number = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""

    def is_reached(self, score: float) -> bool:
        """Return whether a validation's score reaches the target. It does if the figure that is printed does."""
        return self.target is not None and max(score, round(score, 3)) >= self.target


class Config(Section):
    model: ModelConfig
    lora: LoraConfig
    task: TaskConfig
    prompt: PromptConfig
    rollout: RolloutConfig
    train: TrainConfig
    warm_start: WarmStartConfig
    teacher: TeacherConfig = TeacherConfig()
    eval: EvalConfig = EvalConfig()
    tracking: TrackingConfig = TrackingConfig()
    hub: HubConfig = HubConfig()
    _origin: Origin = PrivateAttr(default_factory=Origin)

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def stop_texts(self) -> tuple[str, ...]:
        """Every text that ends a completion."""
        closing_tag = [] if self.prompt.style == "none" else ["</answer>"]
        return (*self.rollout.stop, *closing_tag)

    @property
    def has_episodes(self) -> bool:
        return any(part.has_episodes for part in self.task.parts)

    @property
    def needs_main_thread(self) -> bool:
        """Whether some episodes cannot be played on another."""
        return any(part.has_episodes and not part.tool_workers for part in self.task.parts)

    @property
    def samples_while_learning(self) -> bool:
        return bool(self.rollout.servers and self.rollout.max_lag) and not self.needs_main_thread

    @property
    def validation_interval(self) -> int:
        """Steps between validations, or 0 for none."""
        if not (self.eval.size and self.train.steps):
            return 0
        if self.eval.every is not None:
            return self.eval.every
        # A short run should not sample more for validation than for training.
        completions = self.rollout.prompts_per_step * self.rollout.num_generations
        cost_in_steps = min(self.eval.validation_size, self.eval.size) * self.eval.samples // completions
        steps = math.ceil(self.train.steps / 5)
        if self.eval.target:  # each step after the target is reached is wasted
            steps = min(steps, 10)
        return min(50, max(steps, cost_in_steps))

    def completion_tokens(self, prompt_tokens: int) -> int:
        """Return the most tokens that can follow a prompt."""
        if not self.has_episodes:
            return self.rollout.max_tokens
        room = self.model.max_seq_length - prompt_tokens
        return min(room, self.rollout.episode_tokens or room)

    def updated(self, section: str, **values: Any) -> Self:
        """Return a copy with some keys changed, as in `config.updated("train", steps=10)`. It is not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def with_origin(self, origin: Origin) -> Self:
        copy = self.model_copy()
        copy._origin = origin
        return copy

    def content(self) -> dict[str, Any]:
        """Return every value as JSON, secrets included."""
        content = self.model_dump(mode="json")
        # A part inherits the keys that it leaves unset.
        content["task"]["mix"] = [part.model_dump(mode="json", exclude_unset=True) for part in self.task.mix]
        return content

    def resolved(self) -> dict[str, Any]:
        """Return every value in a form that gives this same config again from any folder, given its secrets."""
        return secrets.withheld(self.content())

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rollout.max_tokens >= self.model.max_seq_length:
            raise ValueError("rollout.max_tokens leaves no room for a prompt: raise model.max_seq_length")
        if not (self.train.steps or self.warm_start.steps):
            raise ValueError("train.steps should be at least 1, unless warm_start.steps is")
        if self.eval.keep == "best" and not self.validation_interval:
            raise ValueError("eval.keep=best needs validation: eval.size, eval.every and train.steps above 0")
        if self.eval.target and not self.validation_interval:
            raise ValueError("eval.target needs validation: eval.size, eval.every and train.steps above 0")
        if self.eval.suite and self.train.minutes:
            raise ValueError("eval.suite cannot be fitted into train.minutes: run `fastgrpo eval --suite` afterwards")
        if self.teacher.alone and not self.teacher.distils:
            raise ValueError("teacher.alone needs teacher.model, and a teacher.weight above 0")
        if self.teacher.alone and (self.rollout.oversample > 1 or self.rollout.dynamic_sampling):
            raise ValueError("teacher.alone ignores rewards, by which rollout.oversample and dynamic_sampling choose")
        if self.teacher.distils and self.rollout.skip_no_signal:
            raise ValueError("rollout.skip_no_signal would skip problems that the teacher can still teach")
        if self.warm_start.source == "teacher" and not self.teacher.model:
            raise ValueError("warm_start.source=teacher needs teacher.model")
        if self.has_episodes and self.rollout.hints:
            raise ValueError("rollout.hints is for single turns. An episode can have a warm start")
        if self.rollout.overlap > 1 and self.needs_main_thread:
            raise ValueError("rollout.overlap plays episodes on a second thread, which task.tool_workers=0 rules out")
        if self.has_episodes and not self.prompt.chat_template:
            raise ValueError("an episode's turns need prompt.chat_template=true")
        if self.warm_start.episodes and not (self.has_episodes and self.warm_start.steps):
            raise ValueError("warm_start.episodes needs warm_start.steps, and a task with tools or an environment")
        for task in self.task.parts:
            most_without_an_answer = task.format_weight + task.accuracy_weight * task.partial_credit / 2
            if 0 < task.accuracy_weight <= most_without_an_answer:
                raise ValueError(
                    "a well-formatted wrong answer could outrank a right one: "
                    "lower task.format_weight or raise task.accuracy_weight"
                )
        return self
