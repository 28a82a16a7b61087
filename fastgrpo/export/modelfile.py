"""The Modelfile with which Ollama prompts a model as training did."""

import logging
import re
from typing import Any

from jinja2 import TemplateError

from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.config import Config
from fastgrpo.export.prompt import SLOT
from fastgrpo.gguf.vocabulary import adds_bos
from fastgrpo.rollouts.templates import CLOCK

log = logging.getLogger(__name__)


def modelfile(file_name: str, tokenizer: Tokenizer, config: Config | None) -> str:
    """Return the Modelfile. Ollama 0.30 may prefer the GGUF file's template to TEMPLATE; both hold the prompt."""
    lines = _line("FROM", f"./{file_name}")
    try:
        lines.append(f'TEMPLATE """{_template(tokenizer.pretrained)}"""')
    except (TemplateError, ValueError) as error:
        log.warning("The Modelfile has no TEMPLATE, so Ollama will choose one: %s", error)
    if config and any(part.has_tools for part in config.task.parts):
        log.warning(
            "The Modelfile's TEMPLATE shows the tools, but has no place for calls and their results. "
            "For those, Ollama must use the GGUF file's own template, as it does from 0.30."
        )
    stops = tokenizer.pretrained.convert_ids_to_tokens(sorted(tokenizer.stop_ids))
    stops += [*tokenizer.stop_texts, *tokenizer.exported_stop_texts]
    for stop in filter(None, dict.fromkeys(stops)):
        lines += _line("PARAMETER stop", stop)
    # Ollama's default penalty works against sums and code, which must repeat themselves.
    lines.append("PARAMETER repeat_penalty 1")
    return "\n".join(lines) + "\n"


def _line(command: str, text: str) -> list[str]:
    """Return a command with its quoted text, or none if it cannot be quoted: a Modelfile has no escapes."""
    if '"""' in text:
        log.warning("A Modelfile cannot hold %r, so its %s is left out.", text, command)
        return []
    quote = '"""' if '"' in text else '"'
    return [f"{command} {quote}{text}{quote}"]


def _template(pretrained: Any) -> str:
    """Return the chat template in Go's syntax, by running the Jinja one and taking its output apart."""
    if not pretrained.chat_template:
        return "{{ .Prompt }}"
    opening, *within, reply = _pieces(pretrained, "user")
    question = "{{ .Content }}".join(["", *within, ""])  # task.prompt_template may print it several times
    after_user, after_assistant, *_ = _pieces(pretrained, "user", "assistant", "user")[len(within) + 1 :]
    try:
        before_system, after_system, _ = _pieces(pretrained, "system", "user")[:3]
    except (TemplateError, ValueError):  # this model takes no system message
        before_system, after_system = opening, "\n\n"
    return "".join([
        "{{ if .System }}", before_system, "{{ .System }}", after_system, "{{ else }}", opening, "{{ end }}",
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{ if eq .Role "user" }}', question, "{{ if $last }}", reply, "{{ else }}", after_user, "{{ end }}",
        '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}', after_assistant, "{{ end }}",
        "{{ end }}{{ end }}",
    ])  # fmt: skip


def _pieces(pretrained: Any, *roles: str) -> list[str]:
    """Return the text around messages of these roles, with whatever Go or a Modelfile would act on escaped."""
    messages = [{"role": role, "content": SLOT} for role in roles]
    text = pretrained.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **CLOCK)
    if adds_bos(pretrained):  # Ollama adds it too
        text = text.removeprefix(pretrained.bos_token)
    return re.sub(r'["{]', lambda found: f'{{{{ "\\x{ord(found[0]):x}" }}}}', text).split(SLOT)
