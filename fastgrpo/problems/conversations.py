"""Reads conversations into transformers' messages, from the layouts of OpenAI, Anthropic and ShareGPT too."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from fastgrpo.core.records import REASONING_KEYS, SYSTEM_ROLES, Chat, Message, Problem
from fastgrpo.gym.verdicts import spelling
from fastgrpo.problems.pictures import PART
from fastgrpo.problems.turn_weights import is_muted

_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "source")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_LISTED_TOOL = re.compile(r"""["']name["']: *["']([^"']+)""")


class Conversation(NamedTuple):
    chat: Chat
    recording: Chat  # all that follows `chat`: the reply, and any tool calls and results before it


def is_conversation(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and bool(cell) and all(map(_is_message, cell))


def read_conversation(cell: Any) -> Conversation:
    """Split a cell into a prompt and the turns that answer it. Raises ValueError if it is no conversation."""
    chat = read_messages(cell)
    recording = after_prompt(chat)
    uses_tools = any(message["role"] == "tool" or message.get("tool_calls") for message in recording)
    if uses_tools and len(recording) < len(chat):
        return Conversation(chat[: -len(recording)], recording)
    has_reply = len(chat) > 1 and chat[-1]["role"] == "assistant"
    prompt = chat[:-1] if has_reply else chat
    if prompt[-1]["role"] != "user":
        raise ValueError(f"the conversation should end with the user's turn or its reply, not '{prompt[-1]['role']}'")
    return Conversation(prompt, chat[len(prompt) :])


def read_messages(cell: Any) -> Chat:
    """Read a cell as transformers' messages. Raises ValueError if it is no conversation."""
    if not is_conversation(cell):
        raise ValueError(f"a conversation is a list of messages with a role and text content, not {cell!r:.60}")
    chat: list[Message] = []
    for given in cell:
        for message in _messages(given):
            # Some data gives each call of a turn a message of its own.
            are_replies = chat and chat[-1]["role"] == message["role"] == "assistant"
            if are_replies and "tool_calls" in message and is_muted(chat[-1]) == is_muted(message):
                message = _joined(chat.pop(), message)
            chat.append(message)
    return tuple(chat)


def after_prompt(chat: Chat) -> Chat:
    """Return the messages that follow the user's last."""
    last = max((place for place, message in enumerate(chat) if message["role"] == "user"), default=-1)
    return chat[last + 1 :]


def final_reply(chat: Chat, *, even_muted: bool) -> str | None:
    """Return the text of the last message, if that is the assistant's and is to be taught."""
    is_reply = chat and chat[-1]["role"] == "assistant"
    return chat[-1]["content"] if is_reply and (even_muted or not is_muted(chat[-1])) else None


def with_system(chat: Chat, system: Any) -> Chat:
    """Put a `system` cell's text at the start of the chat, unless its system message has that text already."""
    if not (isinstance(system, str) and system.strip()):
        return chat
    if chat[0]["role"] not in SYSTEM_ROLES:
        return ({"role": "system", "content": encodable(system)}, *chat)
    if system.strip() in chat[0]["content"]:
        return chat
    return (chat[0] | {"content": f"{encodable(system)}\n\n{chat[0]['content']}"}, *chat[1:])


def with_row_tools(problem: Problem) -> Problem:
    """Add the schemas in the problem's `tools` column. A column that holds anything else is the user's own."""
    cell = _data(problem.columns.get("tools") or problem.columns.get("functions"))
    if not (isinstance(cell, list | tuple) and all(isinstance(each, Mapping) for each in cell)):
        return problem
    functions = [_without_nulls(each.get("function") or each) for each in cell]
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
        return problem
    known = {tool["function"]["name"] for tool in problem.tools}
    known |= set(_LISTED_TOOL.findall(problem.chat[0]["content"]))  # Hermes' data has them in the system message too
    further = [_schema(each) for each in functions if each["name"] not in known]
    return replace(problem, tools=(*problem.tools, *further))


def with_tagged_calls(message: Message) -> Message:
    """Parse the calls that the message's text holds as JSON between <tool_call> tags, as in Hermes' data."""
    with suppress(ValueError):
        calls = [_tool_call(_data(text)) for text in _TAGGED_CALL.findall(message["content"])]
        if calls:
            content = _TAGGED_CALL.sub("", message["content"]).strip()
            return message | {"content": content, "tool_calls": message.get("tool_calls") or calls}
    return message


def encodable(text: str) -> str:
    """Return the text as it is. Raises ValueError if it holds a lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt holds half of a character, which no tokenizer can read") from None
    return text


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping):
        return False
    role, content = _role_and_content(message)
    if role == "assistant" and any(map(message.get, ("tool_calls", "function_call", *REASONING_KEYS))):
        return True  # it may have no content
    if role == "tool" or role in _CALL_ROLES:
        return content is not None  # data, which need not be written as text
    return isinstance(role, str) and isinstance(content, str | list)


def _role_and_content(message: Mapping[str, Any]) -> tuple[Any, Any]:
    is_sharegpt = message.get("role") is None or (message.get("content") is None and message.get("from") is not None)
    role = message.get("from" if is_sharegpt else "role")
    content = message.get("value" if is_sharegpt else "content")
    return (_ROLES.get(role, role) if isinstance(role, str) else None), content


def _messages(given: Mapping[str, Any]) -> list[Message]:
    """Convert a message. It becomes several if it holds tools' results among its parts."""
    role, content = _role_and_content(given)
    rest = {key: value for key, value in given.items() if value is not None and key not in ("from", "value")}
    calls = _tool_calls(rest.pop("tool_calls", None)) + _tool_calls(rest.pop("function_call", None))
    message = rest | {"role": role, "content": content or ""}
    if calls:
        message["tool_calls"] = calls
    if role in _CALL_ROLES:
        return [_call_turn(message | {"role": "assistant"})]
    if role == "tool":
        return [message | {"content": _result(content)}]
    if isinstance(content, list):
        return _from_parts(message, content)
    return [message | {"content": encodable(message["content"])}]


def _call_turn(message: Message) -> Message:
    """Convert ShareGPT's turn whose value is a call or a list of calls, perhaps after reasoning."""
    value = message["content"]
    thought = ""
    if isinstance(value, str):
        tagged = with_tagged_calls(message)
        if tagged.get("tool_calls"):
            return tagged
        thought, closing, value = value.rpartition("</think>")
        thought += closing
    calls = _tool_calls(value)
    if not calls:
        raise ValueError("a function_call turn holds no call")
    return message | {"content": encodable(thought), "tool_calls": calls}


def _from_parts(message: Message, parts: Sequence[Any]) -> list[Message]:
    """Convert a message's parts. The user's pictures are left as a list `images`, for `pictures.in_chat` to read."""
    texts, thoughts, results, images = [], [], [], []
    calls = list(message.get("tool_calls", ()))
    for part in parts:
        match part:
            case {"type": "thinking" | "reasoning"}:
                thoughts.append(_text(part.get("thinking") or part.get("reasoning") or part.get("text") or ""))
            case {"type": "tool_use" | "tool_call" | "function_call"}:
                calls.append(_tool_call(part))
            case {"type": "tool_result"}:
                content = _result(part.get("content") or "")
                results.append({"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": content})
            case {"type": "image" | "image_url" | "input_image"} if message["role"] == "user":
                texts.append(PART)
                images.append(next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None))
            case Mapping() if is_muted(part):
                raise ValueError("a part of a turn has a weight of its own, and only whole turns can")
            case _:
                texts.append(_text([part]))
    message = message | {"content": re.sub(f"\n?{PART}\n?", PART, "\n".join(texts))}
    if images:
        message["images"] = images
    if thoughts:
        message["reasoning_content"] = "\n".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return results if results and not texts else [*results, message]


def _text(content: Any) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            raise ValueError(f"a message can hold only text and, in the user's turns, pictures, not {part!r:.60}")
        texts.append(encodable(text))
    return "\n".join(texts)


def _result(content: Any) -> str:
    """Return a tool's result as text. It may be text, parts of a message, or any data."""
    items = content if isinstance(content, list) else []
    has_parts = any(isinstance(item, Mapping) and item.get("type") in ("text", "image", "image_url") for item in items)
    if isinstance(content, str) or has_parts:
        return _text(content)
    return json.dumps(content, ensure_ascii=False, default=str)


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        function = {}
    name = function.get("name")
    given = function.get("arguments") or function.get("parameters") or function.get("input") or {}
    # OpenAI's API writes the arguments as text, and Arrow gives each call the arguments of all, as None.
    arguments = _data(given) if isinstance(given, str) else _without_nulls(given)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError(f"a tool call has a name and a dict of arguments, unlike {call!r:.60}")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _schema(function: dict[str, Any]) -> dict[str, Any]:
    """Return a function's schema with the keys that chat templates count on."""
    parameters = _data(function.get("parameters") or function.get("input_schema"))
    schema = {"name": function["name"], "description": function.get("description", "")}
    schema["parameters"] = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": schema}


def _joined(earlier: Message, later: Message) -> Message:
    joined = earlier | later
    joined["tool_calls"] = [*earlier.get("tool_calls", ()), *later["tool_calls"]]
    for key in ("content", *REASONING_KEYS):
        texts = [each[key] for each in (earlier, later) if each.get(key)]
        if texts:
            joined[key] = "\n\n".join(map(str, texts))
    return joined


def _tool_calls(cell: Any) -> list[dict[str, Any]]:
    """Read one call or a list of them, perhaps written as text."""
    data = _data(cell) or []
    return [_tool_call(call) for call in data] if isinstance(data, list | tuple) else [_tool_call(data)]


def _data(cell: Any) -> Any:
    """Parse the data that a text spells out. Any other cell stays as it is."""
    if isinstance(cell, str):
        with suppress(ValueError):
            return spelling.literal(cell.strip())
    return cell


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
