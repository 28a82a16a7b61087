"""Describes what a run would do, without loading its weights and without writing anything.

The output is a config file that trains as it is, given its secrets: all but the config stands in comments.
"""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from statistics import median_low

from tabulate import tabulate

from fastgrpo import backends, tracking
from fastgrpo.backends.hub import locate_model, resolve_model
from fastgrpo.config import Config, yaml_files
from fastgrpo.config.minutes import without_default_length
from fastgrpo.config.sources import sources_of
from fastgrpo.core import RunError, UserError
from fastgrpo.core.records import Problem
from fastgrpo.core.secrets import without_known
from fastgrpo.evaluation.provenance import digests_of
from fastgrpo.problems import open_mix, open_solutions, with_epochs_as_steps
from fastgrpo.rollouts import Renderer
from fastgrpo.rollouts.label_room import labelled_examples, with_room_for_labels
from fastgrpo.rollouts.teacher import load_teacher_tokenizer
from fastgrpo.runs import RunFolder, check_starting_adapter
from fastgrpo.runs.changes import check_digests, check_unchanged, has_begun

log = logging.getLogger(__name__)

_PROBLEMS = 64  # per task


def describe_run(config: Config, output: Path, *, restart: bool = False, cards: str | None = None) -> Iterator[str]:
    """Yield the text a section at a time. What only this machine lacks is a warning: the run may be for another.

    `cards` describes several, in place of the estimate for one.
    """
    config = without_default_length(config)
    folder = RunFolder(output)
    folder.check_available()
    check_starting_adapter(config)
    resumes = has_begun(folder) and not restart
    with open_mix(config) as mix:
        config = with_epochs_as_steps(config, mix)
        open_solutions(mix.tasks, config)
        digests = digests_of(config, mix.tasks)
        labelled = labelled_examples(mix.tasks.values())
        problems = {name: [task.next_problem() for _ in range(_PROBLEMS)] for name, task in mix.tasks.items()}
    is_reachable = _is_reachable(config.model.name)
    tokenizer = _tokenizer(config) if is_reachable else None
    if tokenizer:
        config = with_room_for_labels(config, labelled, tokenizer)
    yield _config_with_sources(config)
    yield _comment(f"The run would be in {output}.")
    checks = [lambda: backends.check_requirements(config, training=True), lambda: tracking.check(config)]
    if not restart:
        checks += [lambda: check_unchanged(folder, config), lambda: check_digests(folder, config, digests)]
    for check in checks:
        try:
            check()
        except (UserError, RunError) as error:
            log.warning("This machine would refuse the run. %s", error)
    if not is_reachable:
        log.warning("The Hub cannot be reached, so prompts and memory for %s are unchecked.", config.model.name)
        return
    longest = config.model.max_seq_length - config.rollout.max_tokens
    if tokenizer:
        renderer = Renderer(config, tokenizer)
        first_task = next(iter(problems))
        yield _comment(_first_prompt(renderer, problems[first_task][0]))
        yield _comment(_prompt_lengths(renderer, problems))
        prompts = chain.from_iterable(map(renderer.render_fitting, problems.values()))
        longest = max(len(prompt.ids) for prompt in prompts)
    from fastgrpo.commands.doctor.memory import describe_memory  # it imports torch, which takes seconds

    yield _comment(cards or describe_memory(config, longest))
    if config.rollout.servers:
        from fastgrpo.backends.replicas.command import serve_command

        name, _ = resolve_model(config.model.name, folder.provenance().get("model_revision") if resumes else None)
        adapter = Path(config.model.adapter) if config.model.adapter else None
        command = serve_command(config.updated("model", name=name), adapter, True, "Unset rollout.servers")
        yield _comment(f"Start each replica with this command, and a --host and a --port:\n{command}")


def _config_with_sources(config: Config) -> str:
    """Return the config as YAML, with each value's source in a comment."""
    text = _comment("Each value's source is in a comment. A value without one is the key's default.")
    for section, values in config.resolved().items():
        text += f"{section}:\n"
        for name, value in values.items():
            entry = yaml_files.dump({section: {name: value}}).removeprefix(f"{section}:\n")
            source = _describe_source(config, f"{section}.{name}")
            if not source:
                text += entry
            elif entry.count("\n") == 1:
                text += f"{entry[:-1]}  {_comment(source)}"
            else:  # at the end of the first line, a comment could fall inside a long text
                text += f"  {_comment(f'{name}: {source}')}{entry}"
    return text


def _describe_source(config: Config, key: str) -> str:
    if key == "train.steps" and config.train.epochs:
        return "derived: train.epochs"
    sources = sources_of(config.origin.sources, key)
    return ", ".join(source.name if entry == key else f"{source.name} {entry}" for entry, source in sources.items())


def _is_reachable(name: str) -> bool:
    """Return whether the model can be found. A wrong name is an error; a Hub that is out of reach is not."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        locate_model(name)
    except UserError as error:
        cause = error.__cause__
        if isinstance(cause, LocalEntryNotFoundError) and getattr(cause.__cause__, "response", None) is None:
            return False
        raise
    return True


def _tokenizer(config: Config) -> "backends.Tokenizer | None":
    from fastgrpo.backends.tokenizer import Tokenizer  # not through Unsloth, which needs a GPU

    try:
        tokenizer = Tokenizer.of(config.model)
    except UserError as error:
        log.warning("Prompts are unchecked, and training would fail. %s", error)
        return None
    if config.teacher.model:
        load_teacher_tokenizer(config, tokenizer)
    return tokenizer


def _first_prompt(renderer: Renderer, problem: Problem) -> str:
    lines = [f"A prompt of {problem.task}, as the model reads it:"]
    lines += [f"| {line}" for line in renderer.text(problem).split("\n")]
    if problem.answer is not None:
        lines.append(f"Its answer: {problem.answer}")
    return "\n".join(lines)


def _prompt_lengths(renderer: Renderer, problems: dict[str, list[Problem]]) -> str:
    rows = []
    for name, listed in problems.items():
        prompts = [renderer.render(problem) for problem in listed]
        lengths = [len(prompt.ids) for prompt in prompts]
        too_long = sum(not renderer.fits(prompt) for prompt in prompts)
        rows.append([name, min(lengths), median_low(lengths), max(lengths), too_long])
    table = tabulate(rows, ["task", "shortest", "median", "longest", "too long"])
    return f"Prompt lengths in tokens, over the first {_PROBLEMS} training problems:\n{table}"


def _comment(text: str) -> str:
    """Return the text as YAML comments. Control characters are escaped, for the terminal and for a YAML parser."""
    shown = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in without_known(text))
    return "".join(f"# {line}\n" for line in shown.split("\n"))
