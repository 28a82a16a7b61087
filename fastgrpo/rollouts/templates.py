"""Applies a model's chat template, and knows what that template does about system messages and reasoning."""

import logging
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from jinja2 import TemplateError

from fastgrpo.core import UserError
from fastgrpo.core.pictures import MARK, as_parts
from fastgrpo.core.records import Message

log = logging.getLogger(__name__)

Thinking = Literal["open", "closed"] | None

TODAY = datetime(2024, 7, 26)
"""What a template that reads the clock is told, so that a run has the same prompts on any day. Llama's own default."""
CLOCK: dict[str, Any] = {"strftime_now": TODAY.strftime}
EXPORT_START, EXPORT_END = "{# fastgrpo #}", "{# end of fastgrpo #}"  # around each block that an export adds

QUESTION: Message = {"role": "user", "content": "fastgrpo-question"}
_SYSTEM: Message = {"role": "system", "content": "fastgrpo-system"}
_REPLY: Message = {"role": "assistant", "content": "fastgrpo-reply"}
# How other families spell <think> and </think>, each under a mark by which its template is known.
_SPELLINGS = {
    "<|channel|>analysis": {  # gpt-oss
        "<|channel|>analysis<|message|>": "<think>",
        "<|end|><|start|>assistant<|channel|>final<|message|>": "</think>",
        "<|channel|>final<|message|>": "",
    },
    "<|channel>": {"<|channel>thought\n": "<think>", "<channel|>": "</think>"},  # Gemma 4
    "[THINK]": {"[THINK]": "<think>", "[/THINK]": "</think>"},  # Mistral
}


def without_exported_prompt(source: str) -> str:
    """Return the model's own template. It is empty if the model had none before it was exported."""
    return re.sub(f"(?s){re.escape(EXPORT_START)}.*?{re.escape(EXPORT_END)}", "", source)


class ChatTemplate:
    """A model's chat template. With `thinks`, it is asked to allow reasoning, unless `variables` say otherwise."""

    def __init__(self, pretrained: Any, variables: Mapping[str, Any], *, thinks: bool) -> None:
        self._pretrained = pretrained
        self.variables = dict(variables)
        source = str(pretrained.chat_template)
        self._spellings = next((tags for mark, tags in _SPELLINGS.items() if mark in source), {})
        own_marks = {tag: own for own, tag in self._spellings.items()}
        self.end_of_thinking = own_marks.get("</think>", "\n</think>\n")
        self.answer_channel = own_marks.get("", "")  # what begins a reply that has no reasoning
        self.needs_parts = False  # whether it drops a message's content unless that is a list, as SmolVLM's may
        self.needs_parts = QUESTION["content"] not in self.attempt([QUESTION], reply=True)
        if QUESTION["content"] not in self.apply([QUESTION]):
            raise UserError("The model's chat template drops plain text. Set prompt.chat_template=false.")
        if thinks and self.thinking(self.apply([QUESTION])) == "closed":
            self.variables.setdefault("enable_thinking", True)
            if self.thinking(self.apply([QUESTION])) == "closed":
                log.warning(
                    "The chat template closes the model's <think> block, but prompt.style=think asks for one. "
                    "Set prompt.style=answer, or turn thinking on in prompt.template_args."
                )
        self.takes_system = _SYSTEM["content"] in self.attempt([_SYSTEM, QUESTION], reply=True)

    def apply(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        """Render the conversation, up to where the model's reply begins."""
        if len(messages) > 1 and messages[0]["role"] == "system" and not self.takes_system:
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content'].strip()}\n\n{first['content']}"}, *rest]
        try:
            return self._render(messages, tools, reply=True)
        except (TypeError, ValueError) as error:
            raise UserError(f"The chat template failed: {error}. Check prompt.template_args.") from error
        except TemplateError as error:
            raise UserError(
                f"The model's chat template refuses the prompt: {error}. "
                "Try another prompt.role, such as user, or prompt.chat_template=false."
            ) from error

    def reply_header(self, *, to_answer: bool) -> str:
        """Return what must still follow the prompt before the reply's text, such as the name of gpt-oss's channel.

        Where we can read the model's own channels, it chooses one itself, unless it is `to_answer` at once.
        """
        prompt = self.apply([QUESTION])
        before, found, _ = self.attempt([QUESTION, _REPLY], reply=False).partition(_REPLY["content"])
        header = before.removeprefix(prompt) if found and before.startswith(prompt) else ""
        is_needed = header.strip() and "think>" not in self.with_think_tags(header)
        return header if is_needed and (to_answer or not self._spellings) else ""

    def thinking(self, prompt: str) -> Thinking:
        """Return whether the prompt ends by opening the model's reasoning, by closing it, or neither."""
        text = self.with_think_tags(prompt).rstrip()
        if text.endswith("<think>"):
            return "open"
        return "closed" if text.endswith("</think>") else None

    def without_empty_thinking(self, text: str, *, at_start: bool) -> str:
        """Remove a block of no reasoning from the text's start, or else a closed or open one from its end."""
        start, end = (re.escape(self.in_own_spelling(tag)) for tag in ("<think>", "</think>"))
        return re.sub(rf"^\s*{start}\s*{end}\s*" if at_start else rf"{start}\s*(?:{end}\s*)?$", "", text)

    def continuing(self, opening: str, reply: str) -> str:
        """Return what a model must write to give a reply in its own spelling, if its prompt leaves `opening` open."""
        if opening != "<think>":
            return reply
        before, tag, rest = reply.partition(self.in_own_spelling(opening))
        return rest.removeprefix("\n") if tag and not before.strip() else self.end_of_thinking + reply

    def with_think_tags(self, text: str) -> str:
        """Put the text's reasoning between <think> tags, however the model marks it."""
        for own, tag in self._spellings.items():
            text = text.replace(own, tag)
        return text

    def in_own_spelling(self, text: str) -> str:
        """Replace <think> tags with the model's own marks."""
        for own, tag in self._spellings.items():
            text = text.replace(tag, own) if tag else text
        return text

    def reply_ending(self) -> str:
        """Return what the template writes after a last reply, and then what it writes before the user's next turn."""
        last = self.attempt([QUESTION, _REPLY], reply=False).partition(_REPLY["content"])[2]
        followed = self.attempt([QUESTION, _REPLY, QUESTION], reply=False).partition(_REPLY["content"])[2]
        return last + followed.partition(QUESTION["content"])[0]

    def after_reply(self, messages: Sequence[Message], tools: Sequence[Any]) -> str:
        """Return the template's text from the end of a reply, over further messages, to the start of the next."""
        return self.apply([QUESTION, _REPLY, *messages], tools).partition(_REPLY["content"])[2]

    def attempt(self, messages: Sequence[Message], tools: Sequence[Any] = (), *, reply: bool) -> str:
        """Render the conversation, or nothing if the template refuses it."""
        try:
            return self._render(messages, tools, reply=reply)
        except (TypeError, ValueError, TemplateError):
            return ""

    def _render(self, messages: Sequence[Message], tools: Sequence[Any], *, reply: bool) -> str:
        # prompt_as_trained turns off the prompt that an export's template adds.
        variables = {"prompt_as_trained": False, **CLOCK, **self.variables}
        if tools:
            variables["tools"] = list(tools)
        return self._pretrained.apply_chat_template(
            list(map(self._in_parts, messages)), add_generation_prompt=reply, tokenize=False, **variables
        )

    def _in_parts(self, message: Message) -> Message:
        text = message.get("content")
        has_parts = isinstance(text, str) and (self.needs_parts or MARK.search(text))
        return message | {"content": as_parts(message["content"])} if has_parts else message
