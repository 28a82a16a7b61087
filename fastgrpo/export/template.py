"""Writes a run's prompt into the chat template, so that every program that serves the export prompts as training did.

The model's own template stays whole between two marked blocks, which the variable `prompt_as_trained=false` turns off.
"""

import json
import logging
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from jinja2 import TemplateError

from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.core.records import Message
from fastgrpo.export.prompt import SLOT, RunPrompt
from fastgrpo.gguf.vocabulary import adds_bos
from fastgrpo.rollouts import Renderer
from fastgrpo.rollouts.prompts import shot_turns
from fastgrpo.rollouts.templates import EXPORT_END, EXPORT_START, TODAY, without_exported_prompt

log = logging.getLogger(__name__)

_IS_ON = "(prompt_as_trained is not defined or prompt_as_trained)"


def keep_prompt(tokenizer: Tokenizer, run: RunPrompt) -> None:
    """Give the tokenizer the run's stop texts, and a chat template that turns a bare question into the run's prompt."""
    tokenizer.exported_stop_texts = tuple(text for text in run.config.stop_texts if text not in tokenizer.stop_texts)
    pretrained = tokenizer.pretrained
    renderer = Renderer(run.config, tokenizer)
    problem = run.problem(SLOT)
    prompt = renderer.text(problem)
    tools = list(problem.tools) or None
    # The base may itself be an export, with the prompt of an earlier run.
    own = without_exported_prompt(pretrained.get_chat_template(tools=tools)) if pretrained.chat_template else ""
    if renderer.template:
        template = _chat(own, run, renderer, prompt)
    else:
        template = _plain(own, run, renderer, prompt, pretrained.bos_token if adds_bos(pretrained) else "")
    exported = render(pretrained, [{"role": "user", "content": SLOT}], template) or ""
    if tuple(pretrained(exported, add_special_tokens=False)["input_ids"]) != renderer.render(problem).ids:
        log.warning(
            "The model's chat template cannot hold the run's prompt. Send it as plain text, in this form: %r",
            prompt.replace(SLOT, "QUESTION"),
        )
        template = own
    named = pretrained.chat_template
    if isinstance(named, dict):
        pretrained.chat_template = named | dict.fromkeys(["default", "tool_use"] if tools else ["default"], template)
    else:
        pretrained.chat_template = template or None


def render(pretrained: Any, messages: list[Message], template: str | None = None) -> str | None:
    """Return the prompt that a server would make of the messages, or None if the template refuses them."""
    try:
        return pretrained.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )
    except (TemplateError, TypeError, ValueError):
        return None


def _chat(own: str, run: RunPrompt, renderer: Renderer, prompt: str) -> str:
    """Return the model's own template, with the run's messages set before it and the reply's start after it."""
    assert renderer.template
    variables = renderer.template.variables
    date = TODAY.strftime("%d %b %Y")
    if "date_string" in own and date in prompt:  # llama.cpp would set it to the day's
        variables = {"date_string": date} | variables
    setup = _assignments(variables) + _clock(own) + _messages(run, renderer, renderer.template.takes_system)
    if run.frame.tools:
        setup += f"{{% if not tools %}}{_assignments({'tools': run.frame.tools})}{{% endif %}}"
    start = renderer.reply_start()
    after = f"{{% if {_IS_ON} and add_generation_prompt %}}{{{{ {_literal(start)} }}}}{{% endif %}}"
    return _between(f"{{% if {_IS_ON} %}}{setup}{{% endif %}}", own, after if start else "")


def _plain(own: str, run: RunPrompt, renderer: Renderer, prompt: str, bos: str) -> str:
    """Return the template for a run that used none: the messages' texts, parted by blank lines."""
    texts = "\n\n".join(message["content"] for message in renderer.messages(run.problem(SLOT)))
    start = prompt.removeprefix(texts)
    body = (
        f"{_messages(run, renderer, True)}{{{{ {_literal(bos)} }}}}"
        "{% for message in messages %}{{ ('' if loop.first else '\\n\\n') + message['content'] }}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {_literal(start)} }}}}{{% endif %}}"
    )
    return _between(f"{{% if {_IS_ON} %}}{body}{{% else %}}", own, "{% endif %}")


def _messages(run: RunPrompt, renderer: Renderer, takes_system: bool) -> str:
    """Return Jinja that does to a request's messages what `Renderer.messages` does to a problem's."""
    (system,) = run.frame.system or [{"role": "system", "content": None}]
    values = {
        "role": system["role"],
        "system": system["content"],
        "instructions": renderer.instructions(run.problem(SLOT)),
        "instructions_role": run.config.prompt.role,
        "shots": shot_turns(run.frame.shots),
        "around_question": run.around_question,
        "takes_system": takes_system,
        "needs_parts": bool(renderer.template and renderer.template.needs_parts),
    }
    source = files(__package__).joinpath("messages.jinja").read_text(encoding="utf-8")
    return _assignments({"as_trained": values}) + re.sub(r"(?s)\{#.*?#\}\s*", "", source).strip()


def _clock(own: str) -> str:
    """Return Jinja that stops the clock on the day that training saw."""
    if "strftime_now" not in own:
        return ""
    fields = sorted(set(re.findall(r"%-?[A-Za-z]", own)))
    filled = "".join(f".replace({_literal(field)}, {_literal(TODAY.strftime(field))})" for field in fields)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filled} }}}}{{% endmacro %}}"


def _assignments(variables: Mapping[str, Any]) -> str:
    names = filter(str.isidentifier, variables)  # no template can read another, and it would be code here
    return "".join(f"{{% set {name} = {_literal(variables[name])} %}}" for name in names)


def _between(before: str, own: str, after: str) -> str:
    """Put the model's own template between our two blocks, each of them marked so that it can be removed again."""
    if after:  # Jinja drops a template's last line end
        own = own.removesuffix("\n") + EXPORT_START + after + EXPORT_END
    return EXPORT_START + before + EXPORT_END + own


def _literal(value: Any) -> str:
    """Return a Jinja literal, in which nothing is evaluated."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if value is None:
        return "none"
    return json.dumps(value, ensure_ascii=False, default=str).replace("#}", "\\u0023}")  # or it could spell our marks
