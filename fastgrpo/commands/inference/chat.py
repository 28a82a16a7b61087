"""`fastgrpo chat`: a conversation with a trained model, whose replies arrive as they are written."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from fastgrpo.commands.inference.model import Prompter, open_policies
from fastgrpo.core import UserError
from fastgrpo.core.pictures import Picture
from fastgrpo.core.records import Message, Problem, Tokens, common_length
from fastgrpo.evaluation.plan import Plan
from fastgrpo.problems.pictures import in_text, read_picture
from fastgrpo.rollouts import Renderer

_CONTEXT = 8192  # a conversation outgrows a run's own


class _Streaming(Renderer):
    """Passes on the text of each turn as it grows, and the tools' results between the turns."""

    on_text: Callable[[str], None]
    opening = ""
    _shown = ""

    def show(self, ids: Tokens) -> None:
        # A character whose bytes have not all arrived decodes as the replacement character, and is held back.
        self.show_rest((self.opening + self.decode(ids)).rstrip("\N{REPLACEMENT CHARACTER}"))

    def show_rest(self, text: str) -> None:
        new = text[common_length(self._shown, text) :]
        if new:
            self.on_text(new)
            self._shown = text

    def begin_turn(self, opening: str) -> None:
        self.opening = opening
        self._shown = ""

    def encode_replies(self, problem: Problem, replies: Sequence[Message], last_id: int) -> tuple[Tokens, str]:
        ids, opening = super().encode_replies(problem, replies, last_id)
        self.on_text("".join(f"\n[{reply['name']}] {reply['content']}" for reply in replies) + "\n")
        self.begin_turn(opening)
        return ids, opening


class Chat(AbstractContextManager["Chat"]):
    """Keeps the model loaded until it is closed. The base model, if there is one, has a conversation of its own."""

    def __init__(self, plan: Plan, *, with_base: bool = False) -> None:
        self._prompter = Prompter(plan)
        config = self._prompter.config
        context = max(_CONTEXT, config.model.max_seq_length)
        config = config.updated("model", max_seq_length=context, vllm=False)  # vLLM's engine does not stream
        self._renderer = _Streaming(config, self._prompter.tokenizer)
        self._stack = ExitStack()  # holds the models until `close`
        self._policies = self._stack.enter_context(open_policies(self._prompter, self._renderer, with_base))
        self._replies = count()
        self.messages: list[Message] = []
        self.base_messages: list[Message] = []
        self._pictures: set[Picture] = set()  # those whose marks the messages hold
        self.was_cut_off = False  # whether the latest reply reached a limit

    def send(
        self, text: str, on_text: Callable[[str], None] = lambda _: None, *, images: Any = (), base: bool = False
    ) -> str:
        """Return the reply to `text`, and stream its pieces to `on_text`. With `base`, ask the base model.

        `images` is a picture or a list of them: paths, bytes or Pillow images.
        """
        policy = self._policies.get("base" if base else "trained")
        if policy is None:
            raise UserError("This chat is closed, or was not opened with base=True.")
        history = self.base_messages if base else self.messages
        question = {"role": "user", "content": self._with_pictures(self._prompter.wrap_question(text), images)}
        said = "".join(message["content"] for message in (*history, question))
        pictures = tuple(picture for picture in self._pictures if str(picture) in said)
        problem = Problem("", text, None, messages=(*history, question), pictures=pictures)
        renderer = self._renderer
        prompt = renderer.render(self._prompter.prepare(problem))
        if not renderer.fits(prompt):
            raise UserError(
                "The conversation has outgrown the model's context. Start a new one, with /reset or reset()."
            )
        renderer.on_text = on_text
        renderer.begin_turn(prompt.opening)
        (reply,) = policy.answer([prompt], next(self._replies), on_tokens=renderer.show)
        renderer.show_rest(reply.text)
        history += [question, *(reply.messages or [{"role": "assistant", "content": reply.text}])]
        self.was_cut_off = reply.truncated or bool(reply.outcome and reply.outcome.ending != "finished")
        return reply.text

    def _with_pictures(self, text: str, images: Any) -> str:
        try:
            pictures = [
                read_picture(each, Path()) for each in (images if isinstance(images, list | tuple) else [images])
            ]
            self._pictures.update(pictures)
            return in_text(text, pictures)
        except ValueError as error:
            raise UserError(f"The message was not sent: {error}.") from error

    def reset(self) -> None:
        """Start a new conversation."""
        self.messages, self.base_messages = [], []
        self._pictures = set()

    def close(self) -> None:
        self._policies = {}
        self._stack.close()

    def __exit__(self, *_: object) -> None:
        self.close()
