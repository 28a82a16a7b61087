"""Turns problems into prompt tokens, and sampled tokens back into text."""

import logging
import re
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Self

from fastgrpo.config import Config
from fastgrpo.core import UserError
from fastgrpo.core.pictures import MARK
from fastgrpo.core.records import SYSTEM_ROLES, Completion, Message, Problem, Prompt, Sampling, Tokens, Turn
from fastgrpo.rewards.reading import read_answer
from fastgrpo.rollouts.call_results import one_call_a_turn
from fastgrpo.rollouts.templates import QUESTION, ChatTemplate, without_exported_prompt
from fastgrpo.rollouts.tool_calls import ToolCalls, add_our_tools, shipped_template, shows_tools, takes_several_calls

if TYPE_CHECKING:
    from fastgrpo.backends.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ANSWER_INSTRUCTIONS = "Reply with only the final answer, inside <answer></answer> tags."
_TOOL_INSTRUCTIONS = "Use the tools where they help. Then give the final answer inside <answer></answer> tags."


def gym_instructions() -> dict[str, str]:
    """Return reasoning-gym's system prompts, by name."""
    return import_module("reasoning_gym.utils").SYSTEM_PROMPTS


class Renderer:
    def __init__(self, config: Config, tokenizer: "Tokenizer") -> None:
        self.config = config
        self._tokenizer = tokenizer
        self._context = min(config.model.max_seq_length, tokenizer.max_positions or config.model.max_seq_length)
        has_tools = any(part.has_tools for part in config.task.parts)
        self._opens_answer = config.prompt.style == "answer" and not has_tools  # that would rule a call out
        has_template = bool(without_exported_prompt(str(tokenizer.pretrained.chat_template or "")))
        if config.has_episodes and not has_template:
            tokenizer.pretrained.chat_template = shipped_template("turns")
        is_chat = config.prompt.chat_template and (has_template or config.has_episodes)
        self._instructions = _instructions(config, has_tools)
        source = str(tokenizer.pretrained.chat_template) if is_chat else ""
        unread = [name for name in config.prompt.template_args if not re.search(rf"\b{re.escape(name)}\b", source)]
        if unread:
            log.warning("prompt.template_args.%s has no effect: no chat template reads it.", unread[0])
        self.template: ChatTemplate | None = None
        if is_chat:
            thinks = config.prompt.style == "think"
            self.template = ChatTemplate(tokenizer.pretrained, config.prompt.template_args, thinks=thinks)
            self._reply_header = self.template.reply_header(to_answer=self._opens_answer)
        self.tool_calls = ToolCalls(self.template, tokenizer) if self.template and has_tools else None

    def text(self, problem: Problem) -> str:
        messages = [self._shielded(message, problem) for message in self.messages(problem)]
        if problem.shown_pictures:
            self._prepare_for_pictures()
        if self.template:
            return self._opened(self._apply_template(self.template, messages, problem))
        text = "\n\n".join(message["content"] for message in messages)
        is_plain_continuation = self.config.prompt.style == "none" and not problem.shots
        return self._opened(text if is_plain_continuation else text + "\n\n")

    def render(self, problem: Problem) -> Prompt:
        text = self.text(problem)
        if problem.shown_pictures:
            return Prompt(problem, self._with_picture_tokens(text, problem), self._opening(text))
        # A chat template writes its own BOS.
        ids = self._tokenizer.pretrained(text, add_special_tokens=not self.template, verbose=False)["input_ids"]
        return Prompt(problem, tuple(ids), self._opening(text))

    def _prepare_for_pictures(self) -> None:
        """Refuse a model that takes none. If its tokenizer's template is only for text, take its processor's."""
        processor = self._tokenizer.processor
        if self.config.rollout.servers:
            raise UserError("Replicas take text alone, and the prompts have pictures. Unset rollout.servers.")
        if not self.template:
            raise UserError("Pictures need the model's chat template. Unset prompt.chat_template.")
        if processor.slot not in str(self._tokenizer.pretrained.chat_template) and processor.pretrained.chat_template:
            self._tokenizer.pretrained.chat_template = processor.pretrained.chat_template

    def _with_picture_tokens(self, text: str, problem: Problem) -> Tokens:
        by_digest = problem.shown_pictures
        marked = MARK.findall(" ".join(message["content"] for message in self.messages(problem)))
        pictures = [by_digest[digest] for digest in marked if digest in by_digest]
        return self._tokenizer.processor.encode(text, pictures)

    def _shielded(self, message: Message, problem: Problem) -> Message:
        """Keep a message's own words from passing for a picture that is not there."""
        known = problem.shown_pictures
        text = MARK.sub(lambda found: found[0] if found[1] in known else _broken(found[0]), message["content"])
        return message | {"content": self._without_image_tokens(text)}

    def _without_image_tokens(self, text: str) -> str:
        for token in self._image_tokens:
            text = text.replace(token, _broken(token))
        return text

    @cached_property
    def _image_tokens(self) -> list[str]:
        added = self._tokenizer.pretrained.added_tokens_decoder
        return [added[token].content for token in self._tokenizer.image_ids if token in added]

    def decode(self, ids: Tokens) -> str:
        text = self._tokenizer.decode(ids)
        for stop in self._tokenizer.stop_texts:  # the model's own, which are dropped as its stop tokens are
            text = text.partition(stop)[0]
        text = cut_at_stop(text, self.config)
        return self.template.with_think_tags(text) if self.template else text

    def stops_early(self, text: str) -> bool:
        """Return whether a sampler that set out to write `text` would meet a stop text or token before its end."""
        text = self._without_stop_token(text)
        stops = (*self._stop_tokens, *self._tokenizer.stop_texts)
        return cut_at_stop(text, self.config).strip() != text.strip() or any(stop in text for stop in stops)

    def encode(self, prompt: Prompt, text: str) -> Tokens:
        """Return the tokens that a sampler would have to draw after `prompt`, to give `text` and then stop."""
        text = cut_at_stop(self._without_stop_token(text), self.config)
        is_stopped = text.endswith(self.config.stop_texts)
        rest = text.removeprefix(prompt.opening)
        if self.template:
            starts = {"<think>": self.template.end_of_thinking, "": self.template.answer_channel}
            start = "" if "</think>" in rest else starts.get(prompt.opening, "")
            rest = start + self.template.in_own_spelling(rest)
        return self.ids(rest) if is_stopped else (*self.ids(rest), self._end_of_turn)

    def read_turn(self, problem: Problem, opening: str, completion: Completion) -> Turn:
        text = opening + self.decode(completion.ids)
        message = {"role": "assistant", "content": text}
        fault = None
        may_call = problem.tools and not completion.truncated
        if may_call and self.tool_calls and self.template:
            written = self._tokenizer.pretrained.decode(completion.ids, clean_up_tokenization_spaces=False)
            message, fault = self.tool_calls.read(self.template.in_own_spelling(opening) + written, problem.tools)
        action = read_answer(text, self.config.prompt.style) or read_answer(text, "none") or ""
        is_call = fault or message.get("tool_calls")
        return Turn(message, "" if is_call else text, action, fault, completion.truncated)

    def encode_replies(self, problem: Problem, replies: Sequence[Message], last_id: int) -> tuple[Tokens, str]:
        """Return the tokens between a turn that ended on `last_id` and the next, and the tag that they leave open.

        Earlier turns are never rendered again: templates rewrite them, and the same text can give other ids.
        """
        text = self.between_turns(problem, replies)
        ids = self.ids(text)
        if ids[0] == last_id:  # the end of the turn, which the model has written unless a stop text came first
            ids = ids[1:]
        return ids, self._opening(text)

    def between_turns(self, problem: Problem, replies: Sequence[Message]) -> str:
        """Return the text from the end of a turn, over what the model then reads, to the start of its next."""
        assert self.template
        replies = [self._sanitised(reply) for reply in replies]
        if self.tool_calls and replies and replies[0]["role"] == "tool":
            return self._opened(self.tool_calls.after_call(replies, problem.tools))
        return self._opened(self.template.after_reply(replies, problem.tools))

    @cached_property
    def _shows_tools(self) -> bool:
        return bool(self.template and shows_tools(self.template))

    @cached_property
    def takes_several_calls(self) -> bool:
        return bool(self.template and takes_several_calls(self.template))

    @cached_property
    def rules_out_reasoning(self) -> bool:
        """Whether the prompt has begun the answer, or closed the model's reasoning."""
        is_closed = bool(self.template and self.template.thinking(self.template.apply([QUESTION])) == "closed")
        return self.config.prompt.style != "think" and (self._opens_answer or is_closed)

    def reply_start(self) -> str:
        """Return what we write after the chat template's own prompt."""
        assert self.template
        prompt = self.template.apply([QUESTION])
        return self._opened(prompt).removeprefix(prompt)

    def with_context(self, tokens: int) -> Self:
        """Copy the renderer, with another limit than `model.max_seq_length`."""
        renderer = copy(self)
        renderer._context = tokens
        return renderer

    def episode_limit(self, prompt: Prompt) -> int:
        """Return the most tokens in an episode that starts with this prompt."""
        return min(self._context, len(prompt.ids) + (self.config.rollout.episode_tokens or self._context))

    def ids(self, text: str) -> Tokens:
        """Encode text for the middle of a sequence."""
        pretrained = self._tokenizer.pretrained
        text = self._without_image_tokens(text)
        # SentencePiece would put a space before the text, unless a special token comes first.
        return tuple(pretrained.encode(pretrained.decode([self._end_of_turn]) + text, add_special_tokens=False)[1:])

    def _sanitised(self, reply: Message) -> Message:
        """Keep a reply from spelling a special token or half a character, and drop a recorded call's id."""
        text = reply["content"]
        for token in self._special_tokens:
            text = text.replace(token, _broken(token))
        kept = {key: value for key, value in reply.items() if key in ("role", "name")}  # all that a live reply has
        return kept | {"content": text.encode(errors="replace").decode()}

    @cached_property
    def _special_tokens(self) -> list[str]:
        added = self._tokenizer.pretrained.added_tokens_decoder.values()
        return [token.content for token in added if token.special]

    @cached_property
    def _stop_tokens(self) -> list[str]:
        added = self._tokenizer.pretrained.added_tokens_decoder
        return [added[token].content for token in sorted(self._tokenizer.stop_ids) if token in added]

    def _without_stop_token(self, text: str) -> str:
        """Remove a final stop token, with which some data ends its replies."""
        for stop in self._stop_tokens:
            if text.rstrip().endswith(stop):
                return text.rstrip().removesuffix(stop)
        return text

    @cached_property
    def _end_of_turn(self) -> int:
        """The stop token with which the chat template ends a reply."""
        pretrained = self._tokenizer.pretrained
        stop_ids = self._tokenizer.stop_ids
        after = pretrained.encode(self.template.reply_ending() if self.template else "", add_special_tokens=False)
        return next(token for token in (*after, pretrained.eos_token_id, *sorted(stop_ids)) if token in stop_ids)

    def fits(self, prompt: Prompt) -> bool:
        """Return whether the context has room for a completion after the prompt."""
        return len(prompt.ids) + self.config.rollout.max_tokens <= self._context

    def render_fitting(self, problems: Sequence[Problem]) -> list[Prompt]:
        """Render the prompts that leave room for a completion. None is ever cut; if most are too long, refuse."""
        prompts = [self.render(problem) for problem in problems]
        fitting = [prompt for prompt in prompts if self.fits(prompt)]
        if 2 * len(fitting) < len(prompts):
            raise self.too_long(prompts)
        return fitting

    def too_long(self, prompts: Sequence[Prompt]) -> UserError:
        longest = max(prompts, key=lambda prompt: len(prompt.ids))
        max_tokens = self.config.rollout.max_tokens
        remedy = "That is this model's limit, so lower rollout.max_tokens or change task.params."
        if self._context == self.config.model.max_seq_length:
            remedy = f"Set model.max_seq_length={len(longest.ids) + max_tokens}, or lower rollout.max_tokens."
        if longest.problem.shown_pictures:
            remedy += " With a lower model.image_size, pictures may take fewer tokens."
        return UserError(
            f"Most prompts of {longest.problem.task} do not fit in {self._context} tokens: they take up to "
            f"{len(longest.ids)}, and the completion {max_tokens}. {remedy}"
        )

    def sampling(self, samples: int, temperature: float, seed: int) -> Sampling:
        """Return the sampler's settings, with this run's token limit and stops."""
        max_tokens = self.config.rollout.max_tokens
        stop_texts = self.config.stop_texts + self._tokenizer.stop_texts
        return Sampling(samples, max_tokens, temperature, seed, self._tokenizer.stop_ids, stop_texts)

    def instructions(self, problem: Problem) -> str:
        return "\n\n".join(filter(None, [problem.listing, self._instructions]))

    def messages(self, problem: Problem) -> list[Message]:
        """Return the conversation that poses the problem, with the instructions and the worked examples."""
        system, turns = _split_system(problem)
        messages = [*system, *shot_turns(problem.shots), *turns]
        instructions = self.instructions(problem)
        if not instructions:
            return messages
        role = self.config.prompt.role
        if role == "user":
            first = next(message for message in messages if message["role"] == "user")
            first["content"] = f"{instructions.strip()}\n\n{first['content']}"
        elif messages[0]["role"] in SYSTEM_ROLES:  # many templates take only one
            messages[0]["content"] += f"\n\n{instructions}"
        else:
            messages.insert(0, {"role": role, "content": instructions})
        return messages

    def _apply_template(self, template: ChatTemplate, messages: list[Message], problem: Problem) -> str:
        most_calls = max(len(message.get("tool_calls") or ()) for message in messages)
        if (problem.tools or most_calls) and not self._shows_tools:  # the data's, in a task that runs none
            add_our_tools(self._tokenizer.pretrained)
            self._shows_tools = True
        if most_calls > 1 and not self.takes_several_calls:
            messages = one_call_a_turn(messages)
        text = template.apply(messages, problem.tools)
        if self._without_image_tokens(self.instructions(problem)).strip() not in text:
            role = messages[0]["role"]
            raise UserError(f"The model's chat template drops {role} messages. Try another prompt.role, such as user.")
        return text

    def _opened(self, text: str) -> str:
        """Append whatever a reply must begin with."""
        if self.template:
            ends_thinking = self._opens_answer and self.template.thinking(text) == "open"
            text += self.template.end_of_thinking if ends_thinking else self._reply_header
        return text + "<answer>" if self._opens_answer else text

    def _opening(self, text: str) -> str:
        if self._opens_answer:
            return "<answer>"
        return "<think>" if self.template and self.template.thinking(text) == "open" else ""


def _broken(token: str) -> str:
    """Return text that looks like the token, and is not read as it."""
    return f"{token[0]}\N{ZERO WIDTH SPACE}{token[1:]}"


def _instructions(config: Config, has_tools: bool) -> str | None:
    if config.prompt.system is not None or config.prompt.style == "none":
        return config.prompt.system
    if config.prompt.style == "think":
        return gym_instructions()["DeepSeekZero"]
    return _TOOL_INSTRUCTIONS if has_tools else _ANSWER_INSTRUCTIONS


def cut_at_stop(text: str, config: Config) -> str:
    """Drop what follows a stop text: the token that completes one may carry more characters."""
    for stop in config.stop_texts:
        text = "".join(text.partition(stop)[:2])
    return text


def shot_turns(shots: Sequence[Problem]) -> list[Message]:
    """Return worked examples as earlier turns."""
    turns: list[Message] = []
    for shot in shots:
        _, asked = _split_system(shot)
        turns += [*asked, {"role": "assistant", "content": shot.solution or ""}]
    return turns


def _split_system(problem: Problem) -> tuple[list[Message], list[Message]]:
    """Copy the problem's own system message, if it has one, and its other turns."""
    messages = [dict(message) for message in problem.chat]
    start = 1 if messages[0]["role"] in SYSTEM_ROLES else 0
    return messages[:start], messages[start:]
