"""The whole trainer in this process, with a driver that answers from a function."""

import io
import re
import signal
from statistics import fmean

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from fastgrpo.gguf.files import GgufFile
from fastgrpo.gguf.lora import unpack_adapter
from fastgrpo.gguf.model import unpacked
from fastgrpo.qlora.cli import serve
from fastgrpo.qlora.client import normalise, parse_message, unescape
from fastgrpo.qlora.protocol import Channel
from tests.export.llama_cpp import llama_server, needs_llama_cpp
from tests.export.models import distance, encode, load, logits
from tests.samplers import watch_requests


def letters(text):
    return len(re.findall("[a-z]", text)) / 10


class Driver(io.BytesIO):
    """Both of the trainer's streams. `replies` maps a line's number to what is sent in its place."""

    def __init__(self, replies=None, scale=lambda rewards: rewards):
        super().__init__()
        self.replies, self.scale, self.asked, self.rewards = replies or {}, scale, 0, []

    @property
    def lines(self):
        return self.getvalue().decode().split("\n")[:-1]

    def readline(self):
        self.asked += 1
        if self.asked in self.replies:
            reply = self.replies[self.asked]
            return reply() if callable(reply) else reply
        kind, count, _ = parse_message(self.lines[-1])
        if kind == "PROMPT_REQ":
            return b"PROMPT Say\\nsomething.\n"
        rewards = [letters(unescape(parse_message(line)[2])) for line in self.lines[-1 - int(count) : -1]]
        self.rewards.append(fmean(rewards))
        return f"REWARD {' '.join(map(repr, self.scale(rewards)))}\n".encode()


def run(model, output, *flags, driver=None):
    driver = driver or Driver()
    arguments = ["--grpo-mode", "--model", model, "--lora-out", output, "--lora-rank", 4, "-lr", 0.01]
    arguments += ["--n-gen", 4, "--n-steps", 2, "--grpo-max-tokens", 6, *flags]
    driver.status = serve(list(map(str, arguments)), Channel(driver, driver))
    return driver


def weights(path):
    file = GgufFile(path)
    return torch.cat([file.weights(name).flatten() for name in sorted(file.tensors)])


@pytest.fixture(scope="module")
def two_steps(base, tmp_path_factory):
    output = tmp_path_factory.mktemp("steps") / "out.gguf"
    return output, run(base, output, "--save-every", 1)


def test_the_messages_are_the_protocols(two_steps):
    output, driver = two_steps
    expected = [r"READY\]"]
    for step in (1, 2):
        expected += [rf"PROMPT_REQ:{step}\]", *(rf"GEN:{k}/4\] .*" for k in range(1, 5)), r"REWARD_REQ:4\]"]
        expected += [rf"PROGRESS\] step={step}/2 loss=[0-9.]+ epoch=1/1"]
        expected += [rf"CHECKPOINT\] {re.escape(str(output.with_name(f'out.ckpt{step}.gguf')))}"]
    expected += [r"DONE\] final_loss=[0-9.]+"]
    assert driver.status == 0
    for pattern, line in zip(expected, driver.lines, strict=True):
        assert re.fullmatch(r"\[QLORA:" + pattern, line)
    assert sorted(path.name for path in output.parent.iterdir()) == ["out.ckpt1.gguf", "out.ckpt2.gguf", "out.gguf"]
    assert not torch.equal(weights(output), weights(output.with_name("out.ckpt1.gguf")))


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("number", "reply", "error"),
    [
        (3, b"STOP\n", None),
        (4, b"STOP\n", None),
        (3, b"", None),
        (4, interrupt, None),
        (3, b"HELLO\n", "Expected 'PROMPT"),
        (3, b"PROMPT \xff\n", "not UTF-8"),
        (3, b"PROMPT " + b"long " * 200 + b"\n", "too long"),
        (4, b"REWARD 1 0\n", "Expected 4 rewards, but got 2"),
        (4, b"REWARD 1 0 nan 1\n", "finite number"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_early_end_saves_the_training_so_far(base, two_steps, tmp_path, number, reply, error):
    driver = run(base, tmp_path / "out.gguf", "-c", 100, driver=Driver({number: reply}))
    kind, _, text = parse_message(driver.lines[-1])
    assert (driver.status, kind) == ((1, "ERROR") if error else (0, "DONE"))
    assert (error or "final_loss=") in text
    assert torch.allclose(weights(tmp_path / "out.gguf"), weights(two_steps[0].with_name("out.ckpt1.gguf")))


@pytest.mark.parametrize(("reply", "status"), [(b"HELLO\n", 1), (b"STOP\n", 0)])
def test_an_end_before_any_step_spares_an_earlier_adapter(base, tmp_path, reply, status):
    (tmp_path / "out.gguf").write_text("earlier")
    assert run(base, tmp_path / "out.gguf", driver=Driver({1: reply})).status == status
    assert (tmp_path / "out.gguf").read_text() == "earlier"


def test_raw_and_normalised_rewards_teach_the_same(base, two_steps, tmp_path):
    run(base, tmp_path / "out.gguf", driver=Driver(scale=normalise))
    assert distance(weights(tmp_path / "out.gguf"), weights(two_steps[0])) < 0.01


def test_it_starts_from_an_adapter_which_equal_rewards_leave_alone(base, two_steps, tmp_path):
    driver = Driver(scale=lambda rewards: [0.5] * len(rewards))
    run(base, tmp_path / "out.gguf", "--lora", two_steps[0], "--lora-rank", 16, driver=driver)
    assert driver.status == 0
    assert torch.equal(weights(tmp_path / "out.gguf"), weights(two_steps[0]))
    assert GgufFile(tmp_path / "out.gguf")["adapter.lora.alpha"] == 4


def test_a_transformers_model_with_chosen_targets(tiny, tmp_path):
    run(tiny(), tmp_path / "new/out.gguf", "--lora-targets", "attn_v", "--freeze-layers", 1, "-c", 0)
    assert set(GgufFile(tmp_path / "new/out.gguf").tensors) == {f"blk.1.attn_v.weight.lora_{side}" for side in "ab"}


@pytest.mark.parametrize(
    ("flags", "prompt", "seen"),
    [
        ([], "Hi", "<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        (["--no-chat-template"], "Hi", "<s>Hi"),
        ([], "<|im_start|>Hi", "<s><|im_start|>Hi"),
        ([], "<s>Hi", "<s>Hi"),
    ],
)
def test_what_the_model_is_given(base, tmp_path, monkeypatch, flags, prompt, seen):
    given = set()
    watch_requests(monkeypatch, lambda request: given.add(request.prompt))
    run(base, tmp_path / "out.gguf", *flags, driver=Driver({1: f"PROMPT {prompt}\n".encode(), 2: b""}))
    assert AutoTokenizer.from_pretrained(unpacked(base)).batch_decode(list(map(list, given))) == [seen]


def test_start_up_failures_are_one_error_line(base, tiny, two_steps, tmp_path):
    (tmp_path / "bad.gguf").write_text("not a model")
    failures = {
        "There is no file": [tmp_path / "missing.gguf"],
        "as a GGUF file": [tmp_path / "bad.gguf"],
        "this model is gemma2": [tiny("gemma2")],
        f"{two_steps[0]} does not fit": [tiny("llama", hidden_size=32), "--lora", two_steps[0]],
        "--freeze-layers leaves nothing": [base, "--freeze-layers", 2],
    }
    for message, (model, *flags) in failures.items():
        driver = run(model, tmp_path / "out.gguf", *flags)
        (line,) = driver.lines
        assert (driver.status, line[:13]) == (1, "[QLORA:ERROR]")
        assert message in line
    assert not (tmp_path / "out.gguf").exists()


@pytest.fixture(scope="module")
def learnt(base, tmp_path_factory):
    output = tmp_path_factory.mktemp("learnt") / "out.gguf"
    return output, run(base, output, "--n-steps", 30, "--n-gen", 8)


def test_the_reward_rises(learnt):
    rewards = learnt[1].rewards
    assert fmean(rewards[-5:]) > 1.5 * fmean(rewards[:5])


@needs_llama_cpp
def test_llama_cpp_runs_what_was_learnt(base, learnt, tmp_path):
    folder = unpacked(base)
    unpack_adapter(learnt[0], AutoConfig.from_pretrained(folder), tmp_path)
    ids = encode(folder, "<|im_start|>user\nSay\nsomething.<|im_end|>\n<|im_start|>assistant\n")
    with llama_server(base, learnt[0]) as server:
        trained, untrained = server.greedy(ids, 6), server.greedy(ids, 6, lora=[{"id": 0, "scale": 0}])
    decode = AutoTokenizer.from_pretrained(folder).decode
    assert letters(decode(trained)) > letters(decode(untrained))
    # llama.cpp rounds activations for a quantised model, so it may take a close second.
    ours = logits(load(folder, tmp_path), ids + trained[:-1])[len(ids) - 1 :]
    assert (ours.max(-1).values - ours[range(6), trained]).max() < 0.2
