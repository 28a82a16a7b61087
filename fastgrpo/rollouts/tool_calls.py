"""How a model spells a tool call: in its own chat template's way, or in ours where it has none that can be read."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from fastgrpo.core import UserError
from fastgrpo.core.records import Message, common_length, split_reasoning
from fastgrpo.gym.verdicts import spelling
from fastgrpo.rollouts.arguments import Schemas, parameters, typed, verbatim_grammar
from fastgrpo.rollouts.templates import QUESTION, ChatTemplate

if TYPE_CHECKING:
    from fastgrpo.backends.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# A template is probed with these texts, which are then looked for in what it writes.
_MARK = "fastgrpo-mark"
_RESULT = "fastgrpo-result"
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}}
_PROBE = [{"type": "function", "function": {"name": "probe", "description": _MARK, "parameters": _PARAMETERS}}]
_PROBE_RESULT = {"role": "tool", "name": "probe", "content": _RESULT}
# A response template for transformers' parser: JSON between <tool_call> tags, which many models and ours write.
_TAGGED_JSON = {
    "defaults": {"role": "assistant"},
    "start_anchor": "assistant",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


def shipped_template(name: str) -> str:
    return files(__package__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")


def shows_tools(template: ChatTemplate) -> bool:
    """Return whether the template writes tools' schemas, a call and its result."""
    episode = template.attempt([QUESTION, _call("probe"), _PROBE_RESULT], _PROBE, reply=True)
    return _MARK in template.attempt([QUESTION], _PROBE, reply=True) and _RESULT in episode


def takes_several_calls(template: ChatTemplate) -> bool:
    """Return whether a turn can hold several calls. Llama's template refuses a second, and gpt-oss's drops it."""
    both = _call("probe")
    both["tool_calls"] *= 2
    text = template.attempt([QUESTION, both], _PROBE, reply=False)
    return text.rpartition(QUESTION["content"])[2].count(_MARK) == 2


def add_our_tools(pretrained: Any) -> None:
    log.info("The chat template has no tool calls that can be read, so it gets ours. A warm start teaches them.")
    pretrained.chat_template = shipped_template("tools") + pretrained.get_chat_template()


class ToolCalls:
    """Reads and writes calls. It may change the tokenizer's chat template, which an adapter and its exports keep."""

    def __init__(self, template: ChatTemplate, tokenizer: "Tokenizer") -> None:
        self._template = template
        self._pretrained = tokenizer.pretrained
        self._stops = [self._pretrained.decode([token]) for token in sorted(tokenizer.stop_ids)]
        self._grammar = self._find_grammar()
        if self._grammar is None:
            add_our_tools(self._pretrained)
            self._grammar = self._find_grammar()
        if self._grammar is None:
            raise UserError("The model's chat template cannot hold a tool call and its result. Take another model.")
        self._verbatim = verbatim_grammar(self._grammar)

    def read(self, text: str, tools: Schemas) -> tuple[Message, str | None]:
        """Return the message in a turn's text, stop token included, and what is wrong with its calls."""
        plain = {"role": "assistant", "content": self._without_stop(text)}
        try:
            message = self._pretrained.parse_response(text, self._grammar, prefix="", tools=list(tools))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return plain, "it cannot be parsed"
        message["content"] = self._without_stop(message.get("content") or "").strip()
        calls = [each.get("function") for each in message.get("tool_calls", ())]
        for call in calls:
            if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
                return plain, "it has no name"
            if not isinstance(call.setdefault("arguments", {}), dict):
                return plain, "its arguments are not an object"
        if "tool_call>" in message["content"] and not calls:
            return plain, "it cannot be parsed"
        self._convert_arguments(calls, text, tools)
        return message, None

    def write(self, message: Message, tools: Schemas) -> str | None:
        """Spell a turn with calls as the model does, stop token included. Return None if no spelling holds it all."""
        reasoning, content = split_reasoning(message)
        calls = [{"type": "function", "function": call["function"]} for call in message["tool_calls"]]
        for text in self._spellings(reasoning, content, calls, tools):
            tagged = self._template.with_think_tags(text)
            is_whole = reasoning in text and content in text
            has_stray_tag = tagged.count("</think>") > tagged.count("<think>")
            if is_whole and not has_stray_tag and self._reads_back(text, calls, tools):
                return text
        return None

    def after_call(self, results: Sequence[Message], tools: Schemas) -> str:
        """Return the text from the stop token that ends a call, over its results, to the start of the next turn."""
        call = _call(results[0]["name"])
        call["tool_calls"][0]["id"] = "fastgrpo1"  # or Gemma 4's template gives every result this call's name
        closing = self._after_mark([QUESTION, call, results[0] | {"content": _RESULT}], tools).partition(_RESULT)[0]
        start, _ = self._first_stop(closing)
        if start == len(closing):  # no stop token parts the call from its result
            alone = self._template.attempt([QUESTION, call], tools, reply=False).rpartition(_MARK)[2]
            start = common_length(alone, closing)
        return self._after_mark([QUESTION, call, *results], tools)[start:]

    def _convert_arguments(self, calls: Sequence[Message], text: str, tools: Schemas) -> None:
        texts: list[dict[str, str]] = [{}] * len(calls)
        if self._verbatim and calls:
            verbatim = self._pretrained.parse_response(text, self._verbatim, prefix="")
            texts = [each["function"]["arguments"] for each in verbatim["tool_calls"]]
        for call, written in zip(calls, texts, strict=True):
            schemas = parameters(call["name"], tools)
            for key, value in call["arguments"].items():
                call["arguments"][key] = typed(value, schemas.get(key), written.get(key))

    def _spellings(self, reasoning: str, content: str, calls: list[Message], tools: Schemas) -> Iterator[str]:
        """Yield the turn as the template writes it, for each field that may hold reasoning, and then as we do."""
        bare = {"role": "assistant", "content": "", "tool_calls": calls}
        fields = [{"content": content}]
        if reasoning:
            fields = [{"content": content, key: reasoning} for key in ("reasoning_content", "thinking")]
            fields.append({"thinking": f"{reasoning}\n\n{content}"})  # gpt-oss takes only one of the two
        for own in fields:
            yield self._spelled(bare | own, tools)
        thought = self._template.in_own_spelling(f"<think>{reasoning}</think>\n") if reasoning else ""
        call = self._template.without_empty_thinking(self._spelled(bare, tools), at_start=True)
        yield f"{thought}{content}\n{call}" if content else thought + call

    def _spelled(self, message: Message, tools: Schemas) -> str:
        """Render a turn with calls, from the start of its reasoning to the token that stops it."""
        template = self._template
        prompt = template.apply([QUESTION], tools)
        start = template.without_empty_thinking(prompt, at_start=False) + template.reply_header(to_answer=False)
        whole = template.attempt([QUESTION, message], tools, reply=False)
        text = whole[common_length(start, whole) :]
        if template.thinking(prompt) == "closed":
            text = template.without_empty_thinking(text, at_start=True)
        if any(stop in text for stop in self._stops):
            return text[: self._first_stop(text)[1]]
        return text + self._stop_before_result(tools) if text else ""

    def _stop_before_result(self, tools: Schemas) -> str:
        """Return the stop token of a template, such as GLM's, that ends a call only as it begins the result."""
        closing = self._after_mark([QUESTION, _call("probe"), _PROBE_RESULT], tools).partition(_RESULT)[0]
        start, end = self._first_stop(closing)
        return closing[start:end] or self._pretrained.eos_token or self._stops[0]

    def _reads_back(self, text: str, calls: Sequence[Message], tools: Schemas) -> bool:
        found = self.read(text, tools)[0].get("tool_calls", [])
        return [_comparable(call, tools) for call in found] == [_comparable(call, tools) for call in calls]

    def _after_mark(self, messages: Sequence[Message], tools: Schemas) -> str:
        return self._template.apply(messages, tools).partition(QUESTION["content"])[2].partition(_MARK)[2]

    def _find_grammar(self) -> Any:
        """Find the first response template that reads back a call as the chat template writes it."""
        if not shows_tools(self._template):
            return None
        call = _call("probe")
        text = self._spelled(call, _PROBE)
        for grammar in self._grammars():
            with suppress(ValueError, TypeError, LookupError):
                read = self._pretrained.parse_response(text, grammar, prefix="", tools=_PROBE)
                if [each["function"] for each in read["tool_calls"]] == [call["tool_calls"][0]["function"]]:
                    return grammar
        return None

    def _grammars(self) -> Iterator[Any]:
        from trl import chat_template_utils

        if getattr(self._pretrained, "response_template", None):
            yield self._pretrained.response_template
        yield _TAGGED_JSON
        # TRL itself knows a chat template only by its exact text, which a patched or exported one no longer has.
        yield from (each for each in vars(chat_template_utils).values() if isinstance(each, dict) and "fields" in each)

    def _first_stop(self, text: str) -> tuple[int, int]:
        spans = [(text.find(stop), text.find(stop) + len(stop)) for stop in self._stops if stop in text]
        return min(spans, default=(len(text), len(text)))

    def _without_stop(self, text: str) -> str:
        return next((text.removesuffix(stop) for stop in self._stops if text.endswith(stop)), text)


def _call(name: str) -> Message:
    function = {"name": name, "arguments": {"text": _MARK}}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def _comparable(call: Message, tools: Schemas) -> tuple[str, dict[str, Any]]:
    """Return what must survive of a call. An argument's type need not, nor a value that no schema describes."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    schemas = parameters(name, tools)
    return name, {key: _untyped(value) if key in schemas else None for key, value in arguments.items()}


def _untyped(value: Any) -> Any:
    if isinstance(value, list):
        return [_untyped(each) for each in value]
    if isinstance(value, dict):
        return {key: _untyped(each) for key, each in value.items()}
    with suppress(ValueError):
        if isinstance(value, str) and value != "NaN":  # which would equal nothing
            return _untyped(spelling.literal(value))
    return value
