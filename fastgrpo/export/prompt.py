"""Finds out how a run posed a question, and says what of that an export cannot hold."""

import logging
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Self

from fastgrpo.config import Config, TaskConfig, objects
from fastgrpo.core import UserError
from fastgrpo.core.records import Problem
from fastgrpo.gym import Gym
from fastgrpo.problems import open_task
from fastgrpo.problems.episodes.environment import Environment
from fastgrpo.problems.frames import Frame, load_frames
from fastgrpo.problems.tables.template import PromptTemplate
from fastgrpo.runs import RunFolder

log = logging.getLogger(__name__)

SLOT = "SLOT7f3a"  # stands for a message, to find what a template writes around it


@dataclass(frozen=True)
class RunPrompt:
    config: Config
    frame: Frame = field(default_factory=Frame)
    around_question: tuple[str, ...] = ("", "")  # the texts of `task.prompt_template`, between which the question goes

    @classmethod
    def of(cls, config: Config, run: RunFolder | None) -> Self:
        """Return the prompt of a run, or for a mix that of its first task."""
        parts = config.task.parts
        if parts[0].data == objects.SCRIPT_DATA and config.prompt.system:  # the system message of a script's rows
            system = {"role": "system", "content": config.prompt.system}
            frame = replace(_read_frame(parts[0], config), system=(system,))
            return cls(config.updated("prompt", system=None), frame)
        if run and run.prompt.is_file():
            frames = load_frames(run.prompt)
        else:
            frames = [_read_frame(part, config) for part in parts]
        records = [replace(frame, has_options=None, labels=(), text_column=None).record() for frame in frames]
        prompts = [(record, part.prompt_template) for record, part in zip(records, parts, strict=False)]
        if any(each != prompts[0] for each in prompts):
            log.warning(
                "The tasks of the mix have different system messages, shots, tools or prompt templates, "
                "and a chat template holds one prompt. The export has that of %s.",
                parts[0].title,
            )
        if parts[0].transform:
            log.warning("An export cannot run task.transform. If that writes the prompts, send what it would write.")
        frame = frames[0]
        if any(shot.pictures for shot in frame.shots):
            log.warning(
                "A chat template cannot hold pictures, so send the run's shots (prompt.shots) as earlier turns."
            )
            frame = replace(frame, shots=())
        if frame.has_options or not frame.around_question:
            log.warning("The run showed each question with its own context or options. Send them with yours.")
        around = frame.around_question
        if parts[0].prompt_template and around:
            around = _around_question(parts[0].prompt_template)
        return cls(config, frame, around or ("", ""))

    def problem(self, question: str) -> Problem:
        """Return the question as the run's task would pose it."""
        text = question.join(self.around_question)
        messages = (*self.frame.system, {"role": "user", "content": text})
        frame = self.frame
        return Problem("", text, None, messages=messages, shots=frame.shots, tools=frame.tools, listing=frame.listing)


def _read_frame(part: TaskConfig, config: Config) -> Frame:
    """Read the frame from the task itself, for a run that did not store it."""
    frame = Frame()
    if part.data and part.data != objects.SCRIPT_DATA:
        is_judged_otherwise = part.rewards or part.tests_column or part.environment_factory
        needs_answers = bool(config.prompt.shots and (part.answer_column or not is_judged_otherwise))
        alone = part.model_copy(update={"rewards": [], "tests_column": None, "tools": [], "environment_factory": None})
        try:
            with Gym() as gym:
                frame = Frame.of(open_task(alone, config, gym, needs_answers=needs_answers))
        except UserError as error:
            lost = "its shots (prompt.shots) and any" if config.prompt.shots else "any"
            log.warning("The run's data cannot be read, so the export lacks %s system message in it. %s", lost, error)
    if part.has_tools:
        try:
            with closing(Environment(part.model_copy(update={"environment": None}), {})) as environment:
                frame = replace(frame, tools=environment.with_tools(Problem("", "", None)).tools)
        except UserError as error:
            log.warning("The run's tools cannot be described, so send their schemas with each request. %s", error)
    return frame


def _around_question(source: str) -> tuple[str, ...] | None:
    template = PromptTemplate(source)
    around = template.around_its_column()
    if not around:
        columns = ", ".join(template.variables or template.builtins)
        cause = f"it reads the columns {columns}, and a message is one text"
        if len(template.variables) == 1:
            cause = "it does more with its column than print it"
        log.warning("The export cannot apply task.prompt_template: %s. Write your questions in its form.", cause)
    return around
