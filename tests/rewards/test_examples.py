"""The worked examples in tasks/, and the XML reward."""

import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastgrpo.config import load_config, presets
from fastgrpo.problems.mix import open_mix
from fastgrpo.rewards.xml import XMLReward

palindrome, rewrite = (
    runpy.run_path(presets.find("tasks", name).with_suffix(".py"))["score"] for name in ("palindrome", "query_refiner")
)

REAL = [
    "Never odd or even",
    "Was it a car or a cat I saw?",
    "A man, a plan, a canal: Panama",
    "Step on no pets",
    "No lemon, no melon",
    "Madam, in Eden, I'm Adam",
    "Doc, note: I dissent. A fast never prevents a fatness. I diet on cod.",
]
PROSE = "The cat sleeps through every warm afternoon beside our kitchen window, dreaming of fish."
CHEATS = [
    "a" * 80,
    "a " * 40,
    "cat " + "a" * 72 + " tac",
    "ab" * 40 + "a",
    "level " * 14,
    "Never odd or even " * 5,
    "qwertyuiop cat tac poiuytrewq",
    PROSE + PROSE[::-1],
    "!" * 80,
    "12345678900987654321",
    "\u0430" * 80,
    "a",
    "did" + "." * 77,
    "",
]


@pytest.mark.parametrize("cheat", CHEATS)
def test_every_real_palindrome_beats_prose_which_beats_a_cheat(cheat):
    assert min(palindrome(text, "cat") for text in REAL) > palindrome(PROSE, "cat") > palindrome(cheat, "cat")


def test_english_gets_the_stated_formula():
    assert palindrome("Step on no pets!", "sea") == pytest.approx(0.6 + 0.25 * 15 / 80)
    assert palindrome("Step on no pets!", "small pet") == pytest.approx(0.6 + 0.25 * 15 / 80 + 0.15 / 2)
    assert palindrome("Step on no pots!", "sea") == pytest.approx(0.6 * 5 / 6 + 0.25 * 15 / 80)


LAYOUT = "Reply with <a><b>the first hint</b><c/></a> and <d>...</d>"
B, C, D = "<b>one two three</b>", "<c>four five six</c>", "<d>seven eight nine</d>"
PERFECT = f"<a>\n{B}\n{C}\n</a>\n{D}"


def test_each_step_towards_the_structure_pays():
    ladder = ["Hello", "<a>", "<a><b>", "<a><b>one", f"<a>{B}", f"<a>{B}{C}", f"<a>{B}{C}</a>", PERFECT]
    scores = XMLReward(LAYOUT)(ladder)
    assert scores == sorted(set(scores))
    assert (scores[0], scores[-1]) == (0, 1)


@pytest.mark.parametrize(
    ("text", "aspects"),
    [
        (f"<a>{C}{B}</a>{D}", {"order"}),
        (f"<a>{B}{C}{D}</a>", {"nesting"}),
        (f"<a>{B}<c>four five six</a></c>{D}", {"nesting"}),
        (f"<a>{B}{C}</a><d> ... </d>", {"content"}),
        (f"<a>{B}{C}</a><d>three two one</d>", {"content"}),
        (f"<a>{B}{C}</a><d>go go go go</d>", {"content"}),
        (f"<a><b>The first hint.</b>{C}</a>{D}", {"content"}),
        (PERFECT + D, {"presence"}),
        ("Sure! " + PERFECT, set()),
    ],
)
def test_the_breakdown_names_the_fault(text, aspects):
    result = XMLReward(LAYOUT).breakdown(text)
    assert {name for tag in result.tags.values() for name, value in tag._asdict().items() if value < 1} == aspects
    assert result.score < 1
    assert f"score {result.score:.2f}" in str(result)


@given(st.lists(st.sampled_from([*(f"<{end}{tag}>" for tag in "abcdx" for end in ("", "/")), "<c/>", "hi ", "<"])))
def test_any_text_scores_from_0_to_1(pieces):
    assert 0 <= XMLReward(LAYOUT).breakdown("".join(pieces)).score <= 1


@pytest.mark.parametrize("layout", ["no tags", "<a>", "<a><b></a></b>", "<a/><a/>"])
def test_a_broken_layout_is_refused(layout):
    with pytest.raises(ValueError, match="layout"):
        XMLReward(layout)


def test_a_rewrite_must_keep_the_query_and_add_to_it():
    texts = ["top speed of the jaguar cat", "Jaguar speed?", "how to bake bread", "jaguar speed a b c " * 20]
    assert [rewrite("jaguar speed", f"<rewrite>{text}</rewrite>") for text in texts] == [1, 0, 0, 0.25]


@pytest.mark.parametrize(
    ("name", "weights"), [("palindrome", {"palindrome": 1}), ("query_refiner", {"xml": 1, "rewrite": 0.5})]
)
def test_the_presets_open_from_any_folder_and_their_recipes_share_them(name, weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, recipe = load_config(task=name), load_config(f"{name}-gpu")
    with open_mix(config) as mix:
        assert (mix.tasks[name].rewards.weights, mix.tasks[name].epoch_size) == (weights, 56)
    assert (recipe.task.title, recipe.task.rewards, recipe.prompt) == (name, config.task.rewards, config.prompt)
