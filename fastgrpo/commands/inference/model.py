"""Loads a run's model and its base, and poses new prompts as the run posed its own."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastgrpo import backends
from fastgrpo.config import Config, Reference, TaskConfig, objects
from fastgrpo.core import UserError
from fastgrpo.core.records import Group, Problem, Prompt, Score, Trajectory
from fastgrpo.evaluation.harness import eval_sampling
from fastgrpo.evaluation.plan import Plan, plan_evaluation
from fastgrpo.gym import Gym
from fastgrpo.problems import open_task
from fastgrpo.problems.episodes.environment import Environment
from fastgrpo.problems.frames import Frame, load_frames
from fastgrpo.problems.tables.template import PromptTemplate
from fastgrpo.rewards.code import extract_code
from fastgrpo.rewards.reading import load_extractor
from fastgrpo.rollouts import Renderer, RolloutWorker
from fastgrpo.rollouts.label_room import with_room_for_labels
from fastgrpo.rollouts.scorer import find_answer
from fastgrpo.runs import RunFolder, Weights

log = logging.getLogger(__name__)

_TOOL_KEYS = ("tools", "environment_factory")
_WITHOUT_A_RUN = {"prompt.style": "none", "rollout.max_tokens": 512}


def plan_inference(
    adapter: str | Path | None,
    model: str | Path | None,
    task: Reference | None,
    settings: Mapping[str, Any],
    trust_remote_code: bool = False,
) -> Plan:
    """Plan to answer with the run's config. Weights without a run or a `task` get their plain chat template."""
    if (adapter is None) == (model is None):
        raise UserError("Give --adapter or --model, and not both.")
    weights = Weights.find(Path(adapter).expanduser()) if adapter else None
    stored = weights.run.load_config() if weights and weights.run else None
    defaults: dict[str, Any] = {} if task or stored else dict(_WITHOUT_A_RUN)
    if model:
        defaults["model.name"] = str(model)
    settings = {**defaults, **settings, "eval.samples": 1}
    # `task` may name one part of the run's mix.
    parts = stored.task.parts if stored and stored.task.mix else []
    chosen = next((part for part in parts if part.title == task), None)
    path = weights.path if weights else None
    new_task = None if chosen else task
    plan = plan_evaluation(path, new_task, None, settings, needs_task=False, trust_remote_code=trust_remote_code)
    first = plan.config.task.parts[0]
    if chosen:
        plan = replace(plan, config=plan.config.model_copy(update={"task": chosen}))
    elif task and not (first.data or first.is_seeded):  # no problem is drawn from it, so nothing else checks its name
        with Gym() as gym:
            gym.check(first.name, first.params)
    return plan.on_its_base()


class Prompter:
    """The run's tokenizer, and what it adds to a question: the data's system message and shots, and the tools."""

    def __init__(self, plan: Plan) -> None:
        config = self.config = plan.config
        weights = self.weights = plan.weights
        backends.check_requirements(config, training=False)
        self.tokenizer = backends.load_tokenizer(config.model, weights.path if weights else None)
        part = config.task.parts[0]
        missing = [name for key, name in part.functions if key in _TOOL_KEYS and objects.is_missing(name)]
        if missing:
            log.warning(
                "The run's tools came from Python, as %s did, so the model goes without them. "
                "To name them: --set task.tools=file.py:name.",
                objects.plain_name(missing[0]),
            )
            part = part.model_copy(update={"tools": [], "environment_factory": None})
        # In a game's run, the user takes the environment's place.
        self.task = part.model_copy(update={"rewards": [], "environment": None, "max_concurrent": None})
        default_extract = extract_code if part.tests_column else None
        self.extract = load_extractor(part.extract) if part.extract else default_extract
        self.environment = Environment(self.task, {}) if self.task.has_tools else None
        self.frame = _read_frame(self.task, config, weights.run if weights else None)
        if self.frame.labels and not (weights and weights.run):  # a run's own lengths hold its labels
            example = Problem(self.task.title, "?", None, labels=self.frame.labels, listing=self.frame.listing)
            self.config = with_room_for_labels(config, [example], self.tokenizer)
        self.around_question = self.frame.around_question
        if part.prompt_template and self.around_question:
            self.around_question = PromptTemplate(part.prompt_template).around_its_column()

    def wrap_question(self, question: str) -> str:
        """Put a bare question into the run's `task.prompt_template` or its one context, unless it is there already."""
        around = self.around_question or ("", "")
        is_wrapped = question.startswith(around[0]) and question.endswith(around[-1])
        return question if is_wrapped else question.join(around)

    def prepare(self, problem: Problem) -> Problem:
        """Give the problem the run's system message, shots and tools."""
        chat = problem.chat
        if chat[0] == {"role": "system", "content": self.config.prompt.system}:  # the renderer adds it
            chat = chat[1:]
        elif chat[0]["role"] != "system":
            chat = (*self.frame.system, *chat)
        problem = replace(
            problem, task=self.task.title, messages=chat, shots=self.frame.shots, listing=self.frame.listing
        )
        return self.environment.with_tools(problem) if self.environment else problem

    def score(self, groups: Sequence[Group], trainer_state: Any) -> list[Group]:
        """Extract each answer. New prompts have no reference, so nothing is judged."""
        scored = []
        for group in groups:
            scores = [Score(find_answer(each.text, self.extract, self.config)) for each in group.trajectories]
            scored.append(group.with_values("score", scores))
        return scored


@dataclass(frozen=True)
class Policy:
    """A loaded model, with its adapter on or off."""

    worker: RolloutWorker
    uses_adapter: bool = True

    def answer(self, prompts: Sequence[Prompt], number: int, **changes: Any) -> list[Trajectory]:
        """Sample once for each prompt. `number` seeds the call, and `changes` are to its `Sampling`."""
        sampling = eval_sampling(self.worker.renderer, "inference", number)
        groups = self.worker.rollout(prompts, replace(sampling, trained=self.uses_adapter, **changes))
        return [group.trajectories[0] for group in groups]


@contextmanager
def open_policies(prompter: Prompter, renderer: Renderer, with_base: bool) -> Iterator[dict[str, Policy]]:
    """Load the "trained" policy, which for a bare model is that model, and if wanted the "base" one."""
    config = renderer.config
    weights = prompter.weights
    if with_base and not weights:
        raise UserError("--base shows an adapter's base beside it, so it needs --adapter.")
    environments = {prompter.task.title: prompter.environment} if prompter.environment else {}
    with ExitStack() as stack:

        def load(own: Config, adapter: Path | None = None) -> RolloutWorker:
            backend = stack.enter_context(closing(backends.load_backend(own, prompter.tokenizer, adapter=adapter)))
            return RolloutWorker(renderer, backend, prompter, environments)

        if weights and not weights.is_adapter:
            config = config.updated("model", vllm=config.model.vllm and not with_base)  # one engine fills the GPU
            worker = load(config.updated("model", name=str(weights.path)))
            base = Policy(load(config)) if with_base else None
        else:
            worker = load(config, weights.path if weights else None)
            base = Policy(worker, uses_adapter=False) if with_base else None
        yield {"trained": Policy(worker), "base": base} if base else {"trained": Policy(worker)}


def _read_frame(task: TaskConfig, config: Config, run: RunFolder | None) -> Frame:
    """Return the frame that the run saved, if it has this task and as many shots, or else read it from the data."""
    if run and run.prompt.is_file():
        stored = run.load_config()
        if config.task.parts[0] in stored.task.parts and config.prompt.shots == stored.prompt.shots:
            return load_frames(run.prompt)[stored.task.parts.index(config.task.parts[0])]
    if not task.data or task.data == objects.SCRIPT_DATA:  # a script's system message is in its config
        return Frame()
    plain = task.model_copy(update={"tools": [], "environment_factory": None})
    try:
        with Gym() as gym:
            if task.may_have_labels and not task.tests_column:
                with suppress(UserError):  # the data need not have answers
                    return Frame.of(open_task(plain, config, gym))
            return Frame.of(open_task(plain, config, gym, needs_answers=bool(config.prompt.shots)))
    except UserError as error:
        if config.prompt.shots:
            raise UserError(f"The run's prompt shows rows of its data, which cannot be read: {error}") from error
        log.warning("The run's data cannot be read, so a system message that its rows had is left out. %s", error)
        return Frame()
