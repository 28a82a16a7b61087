"""`fastgrpo chat`: a conversation with a trained model, whose replies arrive as they are written."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Self

from fastgrpo.commands.inference.model import Posing, load_tokenizer, open_policies
from fastgrpo.core.errors import UserError
from fastgrpo.core.records import Message, Problem, Tokens, common_length
from fastgrpo.evaluation.plan import Plan
from fastgrpo.rollouts.prompts import Renderer

_CONTEXT = 8192  # a conversation outgrows a run's own


class _Streaming(Renderer):
    """Passes on the text of each turn as it grows, and the tools' results between the turns."""

    on_text: Callable[[str], None]
    opening = ""
    _shown = ""

    def show(self, ids: Tokens) -> None:
        self.show_rest((self.opening + self.decode(ids)).rstrip("\N{REPLACEMENT CHARACTER}"))  # half a letter waits

    def show_rest(self, text: str) -> None:
        if new := text[common_length(self._shown, text) :]:
            self.on_text(new)
            self._shown = text

    def begin_turn(self, opening: str) -> None:
        self.opening, self._shown = opening, ""

    def encode_replies(self, problem: Problem, replies: Sequence[Message], last_id: int) -> tuple[Tokens, str]:
        ids, opening = super().encode_replies(problem, replies, last_id)
        self.on_text("".join(f"\n[{reply['name']}] {reply['content']}" for reply in replies) + "\n")
        self.begin_turn(opening)
        return ids, opening


class Chat:
    """Keeps the model loaded until it is closed. The base model, if there is one, has a conversation of its own."""

    def __init__(self, plan: Plan, *, with_base: bool = False) -> None:
        context = max(_CONTEXT, plan.config.model.max_seq_length)
        config = plan.config.updated("model", max_seq_length=context, vllm=False)  # vLLM's engine does not stream
        tokenizer = load_tokenizer(plan)
        self._posing = Posing(config, plan.weights)
        self._renderer, self._stack = _Streaming(config, tokenizer), ExitStack()
        self._policies = self._stack.enter_context(
            open_policies(plan.weights, self._renderer, tokenizer, self._posing, with_base=with_base)
        )
        self._replies = count()
        self.messages: list[Message] = []
        self.base_messages: list[Message] = []
        self.was_cut_off = False
        """Whether the latest reply reached a limit."""

    def send(self, text: str, on_text: Callable[[str], None] = lambda _: None, *, base: bool = False) -> str:
        """The reply to `text`, whose pieces go to `on_text` as they are written. With `base`, the base model's."""
        if (policy := self._policies.get("base" if base else "trained")) is None:
            raise UserError("This chat is closed, or was not opened with base=True.")
        history = self.base_messages if base else self.messages
        question = {"role": "user", "content": self._posing.worded(text)}
        renderer = self._renderer
        prompt = renderer.render(self._posing.pose(Problem("", text, None, messages=(*history, question))))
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

    def reset(self) -> None:
        """Start a new conversation."""
        self.messages, self.base_messages = [], []

    def close(self) -> None:
        self._policies = {}
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
