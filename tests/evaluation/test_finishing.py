"""An evaluation gives a completion that was cut off the room to finish."""

from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import pytest
from transformers import Phi3Config

from fastgrpo import UserError, backends
from fastgrpo.config import load_config
from fastgrpo.core.records import Completion
from fastgrpo.core.shapes import longer_context
from fastgrpo.core.textfiles import read_records
from fastgrpo.evaluation.harness import evaluate_policy
from fastgrpo.evaluation.summary import EvalSet, summarise
from tests.episodes.plays import add, scripted
from tests.samplers import Scripted
from tests.tiny import quick_settings

SAVED = Path("eval_problems.jsonl")
SEVENS = {"data": [{"question": f"What is {n} + {7 - n}?", "answer": "7"} for n in range(2)], "held_out": 0}
SLOW = "Let me think about this sum with care. " * 2 + "".join(f"Step {letter}. " for letter in "abcdefghijklmnopqrst")
ENDLESS = " ".join(map(str, islice(count(100), 400)))


@dataclass
class Reciter(Scripted):
    """Goes on with one text from wherever its prompt has got to, a token for each byte."""

    tokenizer: object
    text: str
    context: int
    tokens: int = 0

    def write(self, requests, sampling):
        return [self._rest(request.prompt, request.budget) for request in requests]

    def _rest(self, prompt, budget):
        pretrained = self.tokenizer.pretrained
        written = pretrained.decode(prompt).rpartition("assistant\n")[2].removeprefix("<answer>")
        ids = [*pretrained.encode(self.text.removeprefix(written)), pretrained.eos_token_id]
        kept = tuple(ids[:budget])
        self.tokens += len(kept)
        return Completion(kept, (0.0,) * len(kept), len(kept) < len(ids))


@pytest.fixture
def evaluate(tiny):
    def run(text, task=SEVENS, problems=1, context=4000, **settings):
        """The task's result, and how many tokens were sampled for it."""
        with scripted(tiny(), task, [], **{"rollout__max_tokens": 12} | settings) as (worker, mix):
            worker.sampler = Reciter(worker.sampler.tokenizer, text, context)
            drawn = [mix.next_problem() for _ in range(problems)]
            eval_sets = [EvalSet(drawn[0].task, drawn)]
            groups = evaluate_policy(worker, eval_sets, "base", SAVED)
        (result,) = summarise(eval_sets, {"base": groups}, None).tasks.values()
        return result, worker.sampler.tokens

    return run


@pytest.mark.parametrize("style", ["none", "answer", "think"])
def test_skill_is_read_from_the_finished_text_and_the_rest_from_the_runs_limit(evaluate, style):
    text = f"{SLOW}So the answer is **7**."
    result, _ = evaluate(text, prompt__style=style)
    assert [result.base[key] for key in ("lenient_accuracy", "accuracy", "truncated")] == [1, 0, 1]
    (sample,) = read_records(SAVED)[0]["samples"]
    assert sample["completion"].endswith(text[:12]) and sample["continued"].endswith(text)


def test_a_number_at_which_the_text_happened_to_be_cut_is_not_skill(evaluate):
    result, _ = evaluate("First take 7 and add 1. The answer is 8.", SEVENS | {"extract": "last_number"})
    assert (result.base["lenient_accuracy"], result.base["accuracy"]) == (0, 1)


def test_an_answer_stands_if_the_model_then_never_stops(evaluate):
    result, _ = evaluate(f"It equals 7. It equals {ENDLESS}")
    assert result.base["lenient_accuracy"] == 1


def test_rewards_see_only_the_runs_limit(evaluate):
    seen = []

    def spy(completions, **_):
        seen.extend(completions)
        return [0] * len(completions)

    result, _ = evaluate(f"{SLOW}It is 7.", SEVENS | {"rewards": [spy], "answer_column": "answer"})
    assert (result.base["lenient_accuracy"], seen[-1]) == (1, SLOW[:12])


@pytest.mark.parametrize(
    ("text", "settings", "tokens", "out_of_room"),
    [
        (ENDLESS, {}, 12 + 512, 1),
        (ENDLESS, {"rollout__max_tokens": 200}, 4 * 200, 1),
        (ENDLESS, {"model__max_seq_length": 60, "context": 100}, 100 - 33, 1),
        ("and again " * 200, {}, 12 + 128, 0),
        ("\N{REPLACEMENT CHARACTER}" * 200, {}, 12, 0),
    ],
    ids=["the least room", "a multiple", "the sampler's context", "a loop", "garbled"],
)
def test_a_model_that_never_stops_has_a_bounded_cost(evaluate, text, settings, tokens, out_of_room):
    result, sampled = evaluate(text, **settings)
    assert (sampled, result.out_of_room) == (tokens, out_of_room)
    assert any("room to finish" in note for note in result.notes()) == bool(out_of_room)


def test_an_episode_that_was_cut_off_is_played_again_with_longer_turns(evaluate):
    result, _ = evaluate(f"{SLOW}It is 7.", SEVENS | {"tools": [add], "extract": "last_number"})
    assert [result.base[key] for key in ("lenient_accuracy", "accuracy", "truncated")] == [1, 0, 1]


@pytest.mark.parametrize(("task", "run_context"), [({}, 50), ({"tools": [add]}, 800)], ids=["a turn", "an episode"])
def test_the_room_goes_past_the_context_of_training(evaluate, task, run_context):
    text = f"{ENDLESS[:400]}. It is 7."
    result, _ = evaluate(text, SEVENS | task | {"extract": "last_number"}, model__max_seq_length=run_context)
    assert (result.base["lenient_accuracy"], result.out_of_room) == (1, 0)


def test_an_episode_that_filled_the_context_is_played_again_in_a_longer_one(evaluate):
    task = SEVENS | {"tools": [add], "extract": "last_number"}
    result, _ = evaluate(f"{ENDLESS[:500]}. It is 7.", task, model__max_seq_length=803, rollout__max_tokens=400)
    assert [result.base[key] for key in ("lenient_accuracy", "accuracy", "ended/tokens")] == [1, 0, 1]


@pytest.mark.parametrize(
    ("architecture", "shape", "context"),
    [
        ("qwen2", {}, 100 + 512),
        ("qwen2", {"max_position_embeddings": 300}, 300),
        ("mistral", {"sliding_window": 200}, 200),
        ("mistral", {"sliding_window": 50}, 100 + 512),
    ],
    ids=["with room", "the model's positions", "a window that sharing ignores", "a window on the plain path"],
)
def test_a_backend_has_the_context_that_it_computes_rightly(tiny, architecture, shape, context):
    config = load_config(settings=quick_settings(tiny(architecture, **shape), model__max_seq_length=100))
    with closing(backends.load_backend(config, backends.load_tokenizer(config.model))) as backend:
        assert backend.context == context


@pytest.mark.parametrize(("asked", "given"), [(1024, 2560), (3000, 4096), (5000, 6536)])
def test_the_room_does_not_switch_longrope_to_other_frequencies(asked, given):
    factors = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    shape = Phi3Config(max_position_embeddings=2**17, rope_scaling={"type": "longrope", **factors})
    assert longer_context(shape, asked, room=1536) == given


def test_a_saved_result_is_not_sampled_again(evaluate):
    first, _ = evaluate(ENDLESS)
    assert evaluate(ENDLESS) == (first, 0)


@pytest.mark.parametrize(("old", "new"), [('"samples"', "\0"), ("What is", "Who is")], ids=["damaged", "foreign"])
def test_saved_results_that_cannot_be_used_are_named(evaluate, old, new):
    evaluate("7")
    SAVED.write_text(SAVED.read_text().replace(old, new))
    with pytest.raises(UserError, match=r"^eval_problems\.jsonl.*Delete the file"):
        evaluate("7")
