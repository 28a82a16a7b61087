"""Turns recorded messages into the tokens that sampling them would give, and checks that none of them is lost."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from fastgrpo.core.pictures import MARK
from fastgrpo.core.records import Completion, Message, Prompt, Tokens, Trajectory, reasoning_field, with_reasoning
from fastgrpo.problems.conversations import with_tagged_calls
from fastgrpo.problems.turn_weights import is_muted, unreadable_mark
from fastgrpo.rollouts.call_results import one_call_a_turn, with_matched_results
from fastgrpo.rollouts.prompts import Renderer


class Unteachable(Exception):
    """The tokens would not hold what the recording teaches, or would hold something else."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


def replay(renderer: Renderer, prompt: Prompt, messages: Sequence[Message]) -> Trajectory:
    """Return the episode, masked to the assistant's turns that are to be taught."""
    check_turns(renderer, messages, has_tools=bool(renderer.tool_calls))
    if renderer.tool_calls:  # calls and results take the form that a live episode gives them
        messages = [with_tagged_calls(each) if each["role"] == "assistant" else each for each in messages]
        messages = with_matched_results(messages) if renderer.takes_several_calls else one_call_a_turn(messages)
    trajectory = Trajectory().with_context(prompt.ids)
    opening = prompt.opening
    for at, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        ids = _turn_ids(renderer, replace(prompt, opening=opening), message)
        if is_muted(message):
            trajectory = trajectory.with_context(ids)
        else:
            completion = Completion(ids, (0.0,) * len(ids), truncated=False)
            trajectory = trajectory.with_turn(completion, with_reasoning(message)["content"])
        rest = messages[at + 1 :]
        if rest:
            replies = list(takewhile(lambda each: each["role"] != "assistant", rest))
            _check_shown(renderer, prompt, replies)
            ids, opening = renderer.encode_replies(prompt.problem, replies, ids[-1])
            trajectory = trajectory.with_context(ids)
    return trajectory


def check_turns(renderer: Renderer, messages: Sequence[Message], *, has_tools: bool) -> None:
    """Refuse turns that hold something for which the run has no place."""
    for message in messages:
        if (message.get("tool_calls") or message["role"] == "tool") and not has_tools:
            raise Unteachable(
                "tool calls (tool_calls, or function_call and observation turns) in a task without tools",
                "Give the functions in task.tools.",
            )
        if MARK.search(message["content"]):
            raise Unteachable("a picture after the first turn that is taught", "Show every picture before that turn.")
        if message["role"] != "assistant":
            continue
        mark = unreadable_mark(message)
        if mark:
            raise Unteachable(
                f"a turn marked {mark}", "A turn is taught whole or not at all: mark it weight: 1 or weight: 0."
            )
        field = reasoning_field(message)
        if field and renderer.rules_out_reasoning:
            raise Unteachable(
                f"reasoning in {field}, for which the prompt leaves no room",
                "Set prompt.style=think to teach it, or remove it from the data.",
            )


def _turn_ids(renderer: Renderer, prompt: Prompt, message: Message) -> Tokens:
    text = with_reasoning(message)["content"]
    calls = message.get("tool_calls")
    if calls:
        if len(calls) > 1 and not renderer.takes_several_calls:
            raise Unteachable(
                "parallel tool calls, which the chat template cannot hold, without a result for each",
                "Give each call its own result, or its own turn.",
            )
        assert renderer.tool_calls and renderer.template
        written = renderer.tool_calls.write(message, prompt.problem.tools)
        if written is None:
            raise Unteachable(
                f"a call of {calls[0]['function']['name']} that cannot be read back from the chat template's spelling",
                "Look in its arguments for the template's own quotes or tags.",
            )
        _check_not_stopped(renderer, written)
        return renderer.ids(renderer.template.continuing(prompt.opening, written))
    if prompt.opening == "<answer>" and "<answer>" not in text and "</think>" not in text:
        text = f"<answer>{text.removesuffix('</answer>')}</answer>"
    if prompt.opening == "<answer>" and not text.lstrip().startswith("<answer>"):
        raise Unteachable(
            "working before an answer, for which the prompt leaves no room", "Set prompt.style=think to teach it."
        )
    _check_not_stopped(renderer, text)
    return renderer.encode(prompt, text.lstrip() if prompt.opening else text)


def _check_not_stopped(renderer: Renderer, text: str) -> None:
    if renderer.stops_early(text):
        raise Unteachable("a stop text or token inside a turn", "Remove it, from the turn or from rollout.stop.")


def _check_shown(renderer: Renderer, prompt: Prompt, replies: Sequence[Message]) -> None:
    """Refuse a reply that the template drops, as templates do with roles that they do not know."""
    marked = [reply | {"content": f"fastgrpo-{number}."} for number, reply in enumerate(replies)]
    text = renderer.between_turns(prompt.problem, marked)
    for reply in marked:
        if reply["content"] not in text:
            raise Unteachable(
                f"a turn of the role '{reply['role']}', which the chat template drops there",
                "Give it as user, assistant or tool.",
            )
