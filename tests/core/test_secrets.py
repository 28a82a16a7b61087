import logging
from pathlib import Path

import pytest

import fastgrpo
from fastgrpo.config import load_config
from fastgrpo.config.secrets import keep_secrets, with_secrets
from fastgrpo.core import console, public, secrets
from fastgrpo.core.errors import RunError, UserError
from fastgrpo.problems.episodes.tools import run_calls


@pytest.fixture(autouse=True)
def nothing_seen(monkeypatch):
    monkeypatch.setattr(secrets, "_seen", set())


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ({"apiKey": "abc"}, ["abc"]),
        ({"X-Api-Key": "abc", "API_KEY_2": "def"}, ["abc", "def"]),
        ({"copy": "abc-123", "token": "<b>", "passwd": "abc-123"}, ["abc-123", "abc-123"]),
        ({"db_password": 123456}, ["123456"]),
        ({"auth": {"user": "ada", "value": "pw"}}, ["pw"]),
        ({"api_keys": ["one", "two"]}, ["one", "two"]),
        ({"slack_token": "made_up_for_a_test"}, ["made_up_for_a_test"]),
        ({"key": "9f8e7d6c5b4a3210"}, ["9f8e7d6c5b4a3210"]),
        ({"headers": [["Authorization", "Bearer 9f8e7d6c5b4a3210"]]}, ["9f8e7d6c5b4a3210"]),
        ({"environment": "openenv:wss://ada:p@ss@host/ws?sig=abcd&page=1234"}, ["p@ss", "abcd"]),
        ({"repo": "https://9f8e7d6c5b4a3210@host/a.git"}, ["9f8e7d6c5b4a3210"]),
        ({"api_key_judge": "abc", "dsn": "host=db password=pw1"}, ["abc", "pw1"]),
        ({"db": "Server=host;Password=pw;"}, ["pw"]),
        ({"system": f"Use hf_{'a' * 34}."}, [f"hf_{'a' * 34}"]),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_shape(settings, found):
    stored, taken = secrets.split(settings)
    assert list(taken.values()) == found
    assert secrets.PLACEHOLDER.findall(str(stored)) == list(taken)
    assert secrets.split(stored) == (stored, {})


def test_ordinary_settings_stay():
    settings = {
        **{"max_tokens": 5, "eos_token": "end_of_the_text", "token": "<|im_end|>", "stop_tokens": ["Question-and-so"]},
        **{"answer_key": "ABCD1DCBA2ABCD3", "text_key": "reward_model.ground_truth", "key": "solutionText"},
        **{"api_key": "EMPTY", "api_key_env": "MY_KEY", "credentials": "/keys/account.json", "use_auth": True},
        **{"score_key": "metrics/accuracy", "label_key": "reference-answer"},
        **{"secret": "strawberry", "name": "ada/sk-bert-base-uncased-v2", "url": "ssh://git@host/a?page=1234"},
        "system": "Call postgres://user:password@host or /v1?key=YOUR_KEY, as a risk-free-and-task-specific test.",
    }
    assert secrets.withheld(settings) == settings


def test_errors_and_a_caller_s_log_hide_what_was_given(monkeypatch, caplog):
    monkeypatch.setenv("ANY_NAME", "named-by-a-setting")
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    secrets.split({"password": "a/b c+d's", "api_key": "k1" * 30, "api_key_env": "ANY_NAME"})
    text = f"a%2Fb%20c%2Bd%27s named-by-a-setting from-the-environment {'k1' * 30:.21}, in {Path.cwd()}"
    wanted = f"[hidden] [hidden] [hidden] [hidden], in {Path.cwd()}"
    assert str(RunError(text)) == wanted
    monkeypatch.setattr(logging.getLogger("fastgrpo"), "handlers", [handler := logging.Handler()])
    handler.emit = lambda record: None
    with console.logs_on_stderr():
        logging.getLogger("fastgrpo.data").warning("%s", text)
    assert caplog.messages == [wanted]


def test_a_refused_config_does_not_quote_its_key():
    with pytest.raises(UserError, match="hidden") as refusal:
        load_config(task={"rewards": [{"function": "a.py:b", "args": [{"api_key": "a1" * 50}]}]})
    assert "a1a1" not in str(refusal.value)


def test_a_kept_secret_goes_to_its_own_run_alone(tmp_path, monkeypatch):
    config = load_config(task={"rewards": [{"function": "a.py:b", "args": {"api_key": "mine", "u": "${HF_TOKEN}"}}]})
    monkeypatch.setenv("HF_TOKEN", "for-the-hub")
    keep_secrets(tmp_path / "first", config)
    stored = load_config(config.resolved())
    assert with_secrets(stored, tmp_path / "first").task == config.task
    assert with_secrets(stored, needs_task=False) == stored
    with pytest.raises(UserError, match="FASTGRPO_TASK_REWARDS_0_ARGS_API_KEY"):
        with_secrets(stored, tmp_path / "second")
    with pytest.raises(UserError, match="FASTGRPO_TASK_REWARDS_0_ARGS_API_KEY"):
        fastgrpo.train(config.resolved(), output=tmp_path / "third")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/other/work/own.py:grade", "./own.py:grade"),
        ("/srv/ada", "~"),
        ("/content/drive/My Drive/Ada's clients/our rows.csv", "./our rows.csv"),
        ("See /srv/ada/My Rows/a.csv, and /mnt/b/c.", "See ./My Rows/a.csv, and ./c."),
        ("/srv/ada/.cache/hub/models--Qwen--Qwen3-4B/snapshots/0a1b", "Qwen/Qwen3-4B"),
        ("/no_think </a></b> 1/2/3 /v1/chat https://host/data/a", None),
    ],
)
def test_only_local_paths_are_shortened(text, shown, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/srv/ada"))
    assert public.without_paths(text) == (shown or text)


def test_the_model_reads_no_key_that_a_tool_echoes(monkeypatch):
    def search(fails):
        if fails:
            raise OSError("401 for https://host/?key=in-the-tool-s-code")
        return "Asked with from-the-environment."

    monkeypatch.setenv("SEARCH_API_KEY", "from-the-environment")
    calls = [{"name": "search", "arguments": {"fails": fails}} for fails in (False, True)]
    results = run_calls(calls, {"search": search}, {}, load_config().task)
    assert [result.message["content"] for result in results] == [
        "Asked with [hidden].",
        "{'error': '401 for https://host/?key=[hidden]'}",
    ]


def test_a_rollout_keeps_the_data_s_words_and_loses_a_tool_s_error():
    example = "GET https://host/?key=abcd1234 into /tmp/a/b"
    results = [{"role": "tool", "content": text} for text in (example, str({"error": "no such file"}))]
    [stored] = secrets.redacted_rollouts([{"prompt": example, "error": example, "messages": results}])
    assert stored["prompt"] == results[0]["content"] == example
    assert stored["error"] == stored["messages"][0]["content"] == example.replace("abcd1234", "[hidden]")
    [sent] = public.public_rollouts([stored])
    assert sent["error"] == "[hidden]"
    assert [each["content"] for each in sent["messages"]] == [
        "GET https://host/?key=[hidden] into ./b",
        "{'error': '[hidden]'}",
    ]
