import io
import re
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastgrpo import UserError
from fastgrpo.qlora.client import escape, normalise, parse_message, unescape
from fastgrpo.qlora.protocol import Channel, Stop, decimal, parse_prompt, parse_rewards

LOOKALIKES = ["\n", "\r", "\\", "\\n", "n", "r", " ", "]", "\u2028", "\x85", "\x00", "STOP", "PROMPT ", "REWARD 1"]
LOOKALIKES += ["[QLORA:DONE] final_loss=0", "[QLORA:ERROR] no", "[QLORA:GEN:1/2] "]
texts = st.lists(st.text() | st.sampled_from(LOOKALIKES)).map("".join)
rewards = st.lists(st.floats(-1e38, 1e38), min_size=2, max_size=16)


def asked(raw):
    return Channel(io.BytesIO(raw), io.BytesIO()).ask("PROMPT_REQ:1")


@given(texts)
def test_a_generation_is_one_line_and_arrives_unchanged(text):
    sent = io.BytesIO()
    Channel(io.BytesIO(), sent).send("GEN:1/8", text)
    (line,) = sent.getvalue().splitlines(keepends=True)
    kind, argument, body = parse_message(line.decode())
    assert (kind, argument, unescape(body)) == ("GEN", "1/8", text)


@given(texts, st.sampled_from(["\n", "\r\n"]))
def test_a_prompt_arrives_unchanged(text, ending):
    assert parse_prompt(asked(f"PROMPT {escape(text)}{ending}".encode())) == text


def test_escapes_are_the_protocols():
    assert escape("a\\n\n\r\t") == "a\\\\n\\n\\r\t"
    assert unescape(r"\frac \\n \n" + "\\") == "\\frac \\n \n\\"


@given(rewards)
def test_rewards_arrive_unchanged(values):
    assert parse_rewards("REWARD " + " ".join(map(repr, values)), len(values)) == values


@given(st.binary() | texts.map(str.encode) | texts.map(lambda text: f"REWARD 1 {text}".encode()))
def test_any_line_is_read_or_refused(raw):
    try:
        values = parse_rewards(asked(raw), 2)
    except (UserError, Stop):
        return
    assert values == [float(word) for word in raw.split(b"\n")[0].decode().split()[1:]]


@pytest.mark.parametrize("word", ["nan", "inf", "-Infinity", "1e999", "1e300", "1_0", "\u0661", "0,5", "None"])
def test_a_reward_must_be_a_finite_number(word):
    with pytest.raises(UserError, match="finite number"):
        parse_rewards(f"REWARD 1 {word}", 2)


@pytest.mark.parametrize("raw", [b"", b"STOP", b"STOP\n", b"STOP\r\n"])
def test_stop_and_the_end_of_input_stop(raw):
    with pytest.raises(Stop):
        asked(raw)


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_loss_is_a_plain_decimal(loss):
    assert re.fullmatch(r"-?[0-9]+\.[0-9]+", decimal(loss))
    assert float(decimal(loss)) == pytest.approx(loss, abs=1e-6)
    assert decimal(loss) != "-0.000000"


@given(rewards)
def test_normalising_keeps_order_and_range(values):
    ordered = normalise(sorted(values))
    assert ordered == sorted(ordered)
    assert 0 <= ordered[0] <= 0.5 <= ordered[-1] <= 1


def test_normalising_follows_the_protocol():
    assert normalise([0.1] * 3) == [0.5] * 3
    assert normalise([3, 5]) == pytest.approx([0.5 - 1 / 6, 0.5 + 1 / 6])


def test_a_signal_waits_until_stopping_is_safe():
    channel = Channel(io.BytesIO(), io.BytesIO())
    with channel.stopping_on_signals():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(Stop):
            channel.allow_stop(True)
        signal.raise_signal(signal.SIGINT)  # a second one must not break into the saving
