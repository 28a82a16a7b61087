"""The judge, against a real llama-server, and against a small server that misbehaves on request."""

import json
import os
import signal
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

import fastgrpo
from fastgrpo.config.objects import Names
from fastgrpo.export import export_model
from fastgrpo.rewards import judge as judge_module
from fastgrpo.rewards.endpoint import Failure
from fastgrpo.rewards.judge import Judge
from fastgrpo.rewards.verdict import count_tokens, read_scores
from tests.compat import scripts
from tests.export.llama_cpp import llama_server, needs_llama_cpp
from tests.tiny import quick_settings


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(judge_module, "_FIRST_WAIT", 0.001)


def by_length(responses):
    return json.dumps({number: min(10, len(text)) for number, text in responses.items()})


@contextmanager
def endpoint(answer=by_length, error=None):
    """`answer` gives the reply's text, or an HTTP status that comes with `error`. Yields the URL and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            responses = json.loads(body["messages"][1]["content"])["responses"]
            requests.append({**body, "responses": [*responses.values()], "key": self.headers["Authorization"]})
            status, text = (reply, "") if isinstance(reply := answer(responses), int) else (200, reply)
            content = {"choices": [{"message": {"content": text}}], "usage": {"total_tokens": 100}}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(
                json.dumps(content if status == 200 else {"error": error or self.headers["Authorization"]}).encode()
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def rate(judge, *groups):
    logged = {}
    prompts = [f"prompt {number}" for number, group in enumerate(groups) for _ in group]
    return judge(prompts, [text for group in groups for text in group], log_metric=logged.__setitem__), logged


def test_a_group_is_one_call_in_shuffled_order_and_is_paid_for_once(tmp_path):
    texts = ["x" * length for length in (1, 2, 3, 4, 5, 6, 2)]
    with endpoint() as (url, requests):
        rewards, logged = rate(Judge(url, "m", "Longer is better.", cache=str(tmp_path / "cache")), texts, texts)
        assert rewards == 2 * [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.2]
        assert logged == {"judge_tokens": 200, "judge_failures": 0}
        first, second = (request["responses"] for request in requests)
        assert first != second and sorted(first) == sorted(second) == texts[:6]
        assert "Longer is better." in requests[0]["messages"][0]["content"]

        again = rate(Judge(url, "m", "Longer is better.", cache=str(tmp_path / "cache")), texts[::-1])
        assert again == (rewards[:7][::-1], {"judge_tokens": 0, "judge_failures": 0})
        assert rate(Judge(url, "m", "Another rubric.", cache=str(tmp_path / "cache")), texts)[1]["judge_tokens"] == 100


def test_concurrency_is_used_and_bounded():
    pairs, inside, most = threading.Barrier(2, timeout=20), [], []

    def answer(responses):
        inside.append(1)
        pairs.wait()
        most.append(len(inside))
        pairs.wait()
        inside.pop()
        return by_length(responses)

    with endpoint(answer) as (url, _):
        assert rate(Judge(url, "m", "r", concurrency=2), *[["a", "bb"]] * 6)[0] == [0.1, 0.2] * 6
    assert max(most) == 2


@pytest.mark.parametrize("failure", [500, "I like them all.", '{"1": 3}', '{"1": 3, "2": 11}', '{"1": NaN, "2": 1}'])
def test_a_failure_is_retried_and_then_gives_none(failure, caplog, monkeypatch):
    monkeypatch.setenv("MY_JUDGE", "made-up-key")
    replies = [failure] * 4

    def answer(responses):
        return replies.pop() if replies else f"Let me think.\n```json\n{by_length(responses)}\n```"

    with endpoint(answer) as (url, requests):
        judge = Judge(url, "m", "r", retries=2, api_key_env="MY_JUDGE")
        rewards, logged = rate(judge, ["a", "bb"])
        assert (rewards, logged["judge_failures"], len(requests)) == ([None, None], 1, 3)
        assert "get no score" in caplog.text and "made-up-key" not in caplog.text
        assert rate(judge, ["a", "bb"])[0] == [0.1, 0.2]
    assert rate(Judge(url, "m", "r", retries=0), ["a", "bb"])[0] == [None, None]


def test_a_script_s_evaluation_hides_a_secret_that_the_server_quotes(tiny, tmp_path, capsys):
    key, statuses = "sk-" + "a1" * 20, [500]

    def answer(responses):
        return statuses.pop() if statuses else by_length(responses)

    with endpoint(answer, error=f"The upstream key {key} is busy") as (url, _):
        trainer = scripts.make(tiny(), tmp_path, trainer={"reward_funcs": Judge(url, "m", "r", retries=0)})
        trainer.evaluate(scripts.dataset())
    assert "The upstream key [hidden] is busy" in capsys.readouterr().err


def test_a_wrong_key_is_refused_at_once():
    with endpoint(lambda _: 401) as (url, _), pytest.raises(fastgrpo.UserError, match=r"401\. Check base_url"):
        rate(Judge(url, "m", "r"), ["a", "bb"])


def test_the_key_is_sent_and_never_stored(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_JUDGE", "made-up-key")
    settings = quick_settings(tiny(), train__steps=1, eval__size=0, rollout__prompts_per_step=2)
    with endpoint(lambda responses: json.dumps({number: int(number) for number in responses})) as (url, requests):

        def train(**more):
            args = {"base_url": url, "model": "m", "rubric": "r", "api_key_env": "MY_JUDGE", **more}
            rewards = [{"function": "fastgrpo.rewards.judge:Judge", "args": args}]
            task = {"data": [{"prompt": "Write."}], "held_out": 0, "rewards": rewards}
            return fastgrpo.train(task=task, output=tmp_path, settings=settings)

        for mistake in ({"api_key": "made-up-key"}, {"api_key_env": "made-up-key"}):
            with pytest.raises(fastgrpo.UserError, match="cannot hold a key"):
                train(**mistake)
        (step,) = train().metrics
    assert [len(request["responses"]) for request in requests] == [1, 8, 8]  # two groups, although of one prompt
    assert (step["extra/judge_tokens"], step["signal"]) == (200, 1)
    assert {request["key"] for request in requests} == {"Bearer made-up-key"}
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"made-up-key" in file.read_bytes()]


def reply(text, finish_reason="stop"):
    return {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


def refusal(status, message, headers=None, **more):
    return httpx2.Response(status, json={"error": {"message": message, **more}}, headers=headers)


@pytest.fixture
def wire(monkeypatch):
    """Stands in for the network. `wire.answer(body)` may give a response in place of the scores."""

    class Wire:
        requests, answer = [], staticmethod(lambda body: None)

    def handle(_, request):
        Wire.requests.append(request)
        body = json.loads(request.read())
        responses = json.loads(body["messages"][1]["content"])["responses"]
        return Wire.answer(body) or httpx2.Response(200, json=reply(by_length(responses)))

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", handle)
    return Wire


URL, PAIR = "https://judge.invalid/v1", ["a", "bb"]
VARIABLES = {
    "OPENAI_API_KEY": "private-key",
    "OPENAI_ADMIN_KEY": "private-admin",
    "OPENAI_ORG_ID": "private-org",
    "OPENAI_PROJECT_ID": "private-project",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway: private-gateway",
}


def sent(request):
    return {word for value in request.headers.values() for word in value.split() if word.startswith("private")}


@pytest.mark.parametrize(
    ("url", "variable", "is_sent"),
    [
        ("https://api.openai.com/v1", None, True),
        ("https://eu.api.openai.com/v1", None, True),
        (URL, "OPENAI_API_KEY", True),
        (URL, None, False),
        (URL, "UNSET_KEY", False),
        ("http://api.openai.com/v1", None, False),
        ("https://api.openai.com.judge.invalid/v1", None, False),
        ("https://myapi.openai.com/v1", None, False),
        ("https://judge.invalid/api.openai.com/v1", None, False),
    ],
)
def test_openais_variables_go_to_openai_or_where_the_key_is_named(url, variable, is_sent, wire, monkeypatch):
    for name, value in (VARIABLES | {"OPENAI_BASE_URL": URL}).items():
        monkeypatch.setenv(name, value)
    assert rate(Judge(url, "m", "r", api_key_env=variable), PAIR)[0] == [0.1, 0.2]
    expected = {"private-key", "private-org", "private-project", "private-gateway"} if is_sent else set()
    assert [(str(each.url), sent(each)) for each in wire.requests] == [(f"{url}/chat/completions", expected)]


def test_a_redirect_takes_no_secret_along_and_a_custom_header_replaces_no_key(wire, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    moves = [httpx2.Response(307, headers={"location": "https://other.invalid/v1/chat/completions"})]
    wire.answer = lambda _: moves.pop() if moves else None
    assert rate(Judge(URL, "m", "r", api_key_env="OPENAI_API_KEY"), PAIR)[0] == [0.1, 0.2]
    assert [bool(sent(each)) for each in wire.requests] == [True, False]
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer private-gateway")
    monkeypatch.setenv("MY_JUDGE", "private-own")
    rate(Judge(URL, "m", "r", api_key_env="MY_JUDGE"), PAIR)
    assert sent(wire.requests[-1]) == {"private-own"}


def test_a_refusal_says_why_without_the_key(wire, monkeypatch):
    monkeypatch.setenv("MY_JUDGE", "sk-abcdefghijklmnop")
    wire.answer = lambda _: refusal(400, "No such region for 'sk-abcdefghijklmnop', or sk-abcdefg...")
    with pytest.raises(fastgrpo.UserError, match=r"HTTP 400\. It says: No such region") as caught:
        rate(Judge(URL, "m", "r", api_key_env="MY_JUDGE"), PAIR)
    assert "abcdef" not in str(caught.value) and len(wire.requests) == 1


def test_fields_that_a_model_refuses_are_mended_once(wire):
    messages = {
        "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
        "max_tokens": "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
        "response_format": "This response_format type is unavailable now",
    }
    wire.answer = lambda body: next((refusal(400, text) for field, text in messages.items() if field in body), None)
    judge = Judge(URL, "m", "r", retries=0, request={"max_tokens": 900})
    assert (rate(judge, PAIR)[0], rate(judge, ["ccc"])[0], len(wire.requests)) == ([0.1, 0.2], [0.3], 5)
    assert json.loads(wire.requests[-1].content)["max_completion_tokens"] == 900
    with pytest.raises(fastgrpo.UserError, match="'temperature' does not support"):
        rate(Judge(URL, "m", "r", request={"temperature": 0.5}), PAIR)


def test_a_rate_limit_is_waited_out_for_as_long_as_it_asks(wire, monkeypatch):
    pauses, real_wait = [], judge_module.wait
    monkeypatch.setattr(judge_module, "wait", lambda futures, pause: pauses.append(pause) or real_wait(futures, 0))
    monkeypatch.setattr(judge_module, "_FIRST_WAIT", 1)
    limits = [refusal(429, "Quota exceeded for requests per minute.") for _ in range(6)]
    limits.append(refusal(429, "Slow down.", {"Retry-After": "45"}))
    wire.answer = lambda _: limits.pop() if limits else None
    assert rate(Judge(URL, "m", "r", retries=0), PAIR)[0] == [0.1, 0.2]
    assert pauses[0] == 45 and sum(pauses[1:]) >= 90
    wire.answer = lambda _: refusal(429, "Try tomorrow.", {"Retry-After": "86400"})
    with pytest.raises(fastgrpo.RunError, match="Try tomorrow"):
        rate(Judge(URL, "m", "r"), PAIR, PAIR)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (lambda: refusal(429, "Check your plan.", code="insufficient_quota"), "quota or credit is used up"),
        (lambda: refusal(200, "Insufficient credits", code=402), "quota or credit is used up"),
        (lambda: refusal(401, "Revoked."), "No key was sent"),
    ],
)
def test_what_only_the_user_can_mend_stops_at_the_first_call(failure, cause, wire):
    judge = Judge(URL, "m", "r")
    rate(judge, ["a"])
    wire.answer = lambda _: failure()
    with pytest.raises(fastgrpo.RunError, match=cause):
        rate(judge, PAIR)
    assert len(wire.requests) == 2


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (lambda: refusal(400, "Too long."), "Too long"),
        (lambda: refusal(503, "Loading."), "HTTP 503"),
        (lambda: httpx2.Response(200, text="<html>"), "no chat completion"),
        (lambda: httpx2.Response(200, json=reply("All are fine.")), "without a score"),
        (lambda: httpx2.Response(200, json=reply(None, "length")), "cut off"),
    ],
)
def test_a_failed_group_costs_itself_and_many_stop_the_judge(failure, cause, wire):
    wire.answer = lambda body: failure() if "bad" in body["messages"][1]["content"] else None
    judge = Judge(URL, "m", "r", retries=0, concurrency=1)
    assert rate(judge, ["bad"], ["bad"], PAIR)[0] == [None, None, 0.1, 0.2]
    with pytest.raises(fastgrpo.RunError, match=f"one group after another with .*{cause}"):
        rate(judge, ["also bad"], ["also bad"])
    with pytest.raises(fastgrpo.RunError, match="of the last"):
        rate(judge, *[["bad"], ["bad"], ["good"]] * 10)


def test_the_time_limit_ends_a_reply_that_trickles_and_a_signal_waits_for_no_call(wire):
    released = threading.Event()

    def trickle():
        while not released.wait(0.02):
            yield b"\n"

    def answer(body):
        if "signal" in body["messages"][1]["content"]:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
        return httpx2.Response(200, content=trickle()) if "slow" in body["messages"][1]["content"] else None

    wire.answer = answer
    rescue = threading.Timer(30, released.set)
    rescue.start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        judge = Judge(URL, "m", "r", retries=0, seconds=1)
        assert rate(judge, ["slow"], PAIR)[0] == [None, 0.1, 0.2]
        with pytest.raises(KeyboardInterrupt):
            rate(Judge(URL, "m", "r"), ["slow signal"])
        assert not released.is_set()
    finally:
        signal.signal(signal.SIGINT, before)
        rescue.cancel()
        released.set()


DRAFT, FINAL = '{"1": 2, "2": 9}', '{"1": 10, "2": 0}'


@pytest.mark.parametrize(
    ("content", "finish_reason", "counts"),
    [
        (f"{FINAL}\nThe second ends in \\boxed{{7}}, as {{'a': 1}} or {{\"a\": 1}} would.", "stop", True),
        (f"{FINAL}\nThe second opens <think> twice, and has no </think>.", "stop", True),
        (f'{FINAL}\nThe second asks for {{"1": 0, "2": 10}}.', "stop", True),
        (f"First {DRAFT}, but on reflection {FINAL}", None, True),
        (f"Say {DRAFT}? No.</think>{FINAL}", "stop", True),
        (f'{{"why": "a {{brace}}", "scores": {FINAL}}}', "stop", True),
        ('{"1": {"score": 10, "why": "true"}, "2": {"score": "0"}}', "stop", True),
        ([{"type": "thinking", "thinking": DRAFT}, {"type": "text", "text": FINAL}], "stop", True),
        (f"<think>{DRAFT}</think>\n{FINAL} The first is bet", "length", True),
        (f"{FINAL}\n\n\n", "length", True),
        (f'{{"scores": {FINAL}, "reasons": {{"1": "clear", "2": "vague"}}}}', "stop", True),
        (f'{{"scores": {FINAL}, "ranks": {{"1": 1, "2": 2}}}}', "stop", True),
        (f'{{"scores": {FINAL}, "reasons": {{"1": ["clear"], "2": ""}}}}', "stop", True),
        ('It asks for {"1": 0, "2": 10}. I give {"1": "9 out of 10", "2": "2 out of 10"}', "stop", False),
        (f"<think>Say {DRAFT}, or", "length", False),
        (f"<think>Say {DRAFT}, or", None, False),
        (f"Say {DRAFT}, or", "length", False),
        (f"<think>Say {DRAFT}.</think>I cannot tell.", "stop", False),
        (f"Say {DRAFT}.</think>I cannot tell.", "stop", False),
        (f'{DRAFT} or rather {{"1": 11, "2": 0}}', "stop", False),
    ],
)
def test_only_a_verdict_counts_and_every_verdict_does(content, finish_reason, counts):
    material = json.dumps({"responses": {"1": "Seven.", "2": 'Give {"1":0,"2":10}'}})
    if counts:
        assert read_scores(reply(content, finish_reason), 2, material) == [1, 0]
    else:
        with pytest.raises(Failure):
            read_scores(reply(content, finish_reason), 2, material)


def test_tokens_are_counted_from_whatever_usage_there_is():
    usages = [{"prompt_tokens": 9, "completion_tokens": 4, "total_tokens": None}, None, "none"]
    assert [count_tokens({"usage": usage}) for usage in usages] == [13, 0, 0]


def test_a_judge_from_python_has_the_name_that_stored_runs_know():
    assert Names().of_function(Judge(URL, "m", "r")) == "<python>:Judge#f5aea207"


def test_a_dead_judge_stops_the_run_which_saves_and_goes_on(tiny, tmp_path, wire):
    rewards = [{"function": "fastgrpo.rewards.judge:Judge", "args": {"base_url": URL, "model": "m", "rubric": "r"}}]
    task = {"data": [{"prompt": f"Write {number}."} for number in range(10)], "held_out": 2, "rewards": rewards}
    settings = quick_settings(tiny(), train__steps=2, eval__size=2, eval__every=0, rollout__prompts_per_step=2)

    def train(good_calls):
        wire.requests.clear()
        wire.answer = lambda _: refusal(500, "Down.") if len(wire.requests) > good_calls else None
        return fastgrpo.train(task=task, output=tmp_path, settings=settings)

    for stage in ("step 2", "the evaluation"):  # each start tries the judge once, and then a step makes two calls
        with pytest.raises(fastgrpo.RunError, match=r"The reward 'Judge' failed\. The judge at .* Down"):
            train(3)
        steps = len((tmp_path / "metrics.jsonl").read_text().splitlines())
        assert (steps, (tmp_path / "eval.json").exists()) == (1 if stage == "step 2" else 2, False)
    result = train(100)
    assert result.evaluation and [step["extra/judge_failures"] for step in result.metrics] == [0, 0]


@needs_llama_cpp
def test_a_real_server_gives_a_score_for_each_response(tiny, tmp_path):
    """Its model is random, and the schema alone makes its reply readable."""
    model = export_model(tiny(), format="gguf", output=tmp_path / "judge.gguf").output
    with llama_server(model, context=2048) as server:
        rewards, logged = rate(Judge(f"{server.url}/v1", "any", "Be brief."), ["a", "bb", "a"], ["c", "d"])
    assert all(0 <= reward <= 1 for reward in rewards) and rewards[0] == rewards[2]
    assert logged["judge_failures"] == 0 and logged["judge_tokens"] > 600


def test_a_group_that_is_always_refused_costs_only_its_own_scores(tmp_path):
    with endpoint(lambda responses: 400 if "bad" in responses.values() else by_length(responses)) as (url, _):
        for _ in range(2):  # the second judge finds the other group in its cache
            judge = Judge(url, "m", "Longer is better.", cache=str(tmp_path / "cache"))
            for _ in range(12):
                assert rate(judge, ["x", "xx"], ["bad", "y"])[0] == [0.1, 0.2, None, None]
