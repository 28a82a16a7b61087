import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard, constants
from huggingface_hub.utils import HFValidationError, validate_repo_id
from hypothesis import given
from hypothesis import strategies as st

import fastgrpo
from fastgrpo import tracking
from fastgrpo.config import load_config
from fastgrpo.core.errors import RunError, UserError
from fastgrpo.evaluation.results import EvalResult, Gain, TaskResult
from fastgrpo.tracking.card import model_card, save_card
from tests.tiny import quick_settings
from tests.tracking.loopback_hub import TOKEN, Repo


def publish(config, folder):
    with tracking.Reporter(config, folder) as reporter:
        reporter.publish()


def test_a_run_pushes_its_checkpoints_and_a_model_that_loads(hub, tiny, tmp_path, monkeypatch):
    from peft import AutoPeftModelForCausalLM

    settings = quick_settings(tiny(), train__save_every=2, hub__repo="sums", hub__checkpoints=True)
    result = fastgrpo.train("cpu", output=tmp_path / "run", settings=settings)

    repo = hub.repos["ada/sums"]
    assert repo.private
    assert {"adapter_model.safetensors", "checkpoints/checkpoint-2/adapter_model.safetensors"} <= {*repo.files}
    for name, content in repo.files.items():
        assert content == (result.output / name).read_bytes() or name.endswith(("adapter_config.json", "config.yaml"))
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / name).write_bytes(content)
    assert not [name for name in repo.files if name.endswith((".pt", ".pth", ".bin"))]
    monkeypatch.chdir(tiny().parent)  # where the card says that a local base should be
    assert AutoPeftModelForCausalLM.from_pretrained(tmp_path / "clone").peft_config["default"].r == 4

    card, task = ModelCard(repo.files["README.md"].decode()), result.evaluation.tasks["chain_sum"]
    assert card.data.library_name == "peft"
    assert 'from_pretrained("ada/sums")' in card.text
    assert f"| reward | {task.base['reward']:.3f} | {task.trained['reward']:.3f} |" in card.text
    assert not list(result.output.glob(".partial-*"))
    assert not [f for f in result.output.rglob("*") if f.is_file() and TOKEN.encode() in f.read_bytes()]


def test_the_weights_at_the_top_are_pushed_with_their_step_and_nothing_that_was_set_aside(hub, finished):
    config, folder = finished(hub__repo="sums", hub__rollouts=True)
    best, last = (folder.checkpoints / name / "adapter_model.safetensors" for name in ("checkpoint-3", "checkpoint-6"))
    assert best.read_bytes() != last.read_bytes()
    shutil.copytree(last.parent, folder.path / "set-aside-1")
    shutil.copy(best, folder.path)
    (folder.path / "step.txt").write_text("3\n")
    publish(config, folder)
    files = hub.repos["ada/sums"].files
    assert (files["adapter_model.safetensors"], files["step.txt"]) == (best.read_bytes(), b"3\n")
    assert b"the weights of step 3" in files["README.md"]
    assert not [name for name in files if "/" in name]


def test_without_a_repo_the_hub_hears_nothing(hub, finished):
    config, folder = finished()
    tracking.check(config)
    publish(config, folder)
    assert hub.requests == []


@pytest.mark.parametrize("rollouts", [False, True])
def test_training_data_goes_only_when_asked_and_other_files_never(hub, finished, rollouts):
    config, folder = finished(hub__repo="ada/sums", hub__rollouts=rollouts)
    (folder.path / "my_data.json").write_text("[]")
    publish(config, folder)
    files = hub.repos["ada/sums"].files
    question = json.loads(folder.rollouts.read_text().splitlines()[0])["prompt"].split(": ")[-1].strip()
    assert any(question.encode() in content for content in files.values()) == rollouts
    assert not [name for name in files if name.startswith(("my_data", "checkpoints", "eval_problems"))]


def test_a_public_repo_needs_consent(hub, finished):
    hub.repos["ada/sums"] = Repo(private=False)
    with pytest.raises(UserError, match=r"ada/sums is public.*hub.private=false"):
        tracking.check(finished(hub__repo="sums")[0])
    with pytest.raises(RunError, match="is public"):
        publish(*finished(hub__repo="sums"))
    assert not hub.repos["ada/sums"].files
    publish(*finished(hub__repo="new", hub__private=False))
    assert not hub.repos["ada/new"].private


def test_the_check_names_what_is_missing_and_creates_nothing(hub, monkeypatch):
    config = load_config(settings={"hub.repo": "sums"})
    tracking.check(config)
    assert not hub.repos
    hub.repos["ada/sums"], hub.failures = Repo(private=True), {"auth-check/write": 403}
    with pytest.raises(UserError, match="does not let this login write"):
        tracking.check(config)
    hub.failures = {"whoami": 503}
    with pytest.raises(RunError, match="503"):
        tracking.check(config)
    hub.failures, hub.role = {}, "read"
    with pytest.raises(UserError, match="may only read"):
        tracking.check(config)
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(UserError, match=r"401.*hf auth login"):
        tracking.check(config)
    monkeypatch.delenv("HF_TOKEN")
    for needs_login in (config, load_config(settings={"tracking.tool": "trackio", "tracking.space": "a/b"})):
        with pytest.raises(UserError, match="needs a Hugging Face login"):
            tracking.check(needs_login)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        tracking.check(config)


def test_a_repo_that_cannot_be_created_is_refused_before_the_first_step(hub, finished):
    with pytest.raises(UserError, match=r"grace/sums.*under this namespace"):
        tracking.Reporter(*finished(hub__repo="grace/sums")).begin(0)


def test_a_failed_push_keeps_the_run_and_the_same_command_retries_it(hub, finished, cli):
    _, folder = finished()
    kept = {file: file.read_bytes() for file in (folder.metrics, folder.path / "adapter_model.safetensors")}
    command = ["train", "--config", folder.config, "--output", folder.path, "--set", "hub.repo=sums"]
    hub.failures = {"/commit/": 500}
    failed = cli(*command)
    assert failed.returncode == 1
    assert "status 500, Out of order" in failed.stderr
    assert "same command again" in failed.stderr
    hub.failures = {}
    assert cli(*command).returncode == 0
    assert all(file.read_bytes() == content for file, content in kept.items())
    assert all(hub.repos["ada/sums"].files[file.name] == content for file, content in kept.items())


def test_a_slow_push_holds_up_nothing_and_outlives_its_checkpoint(hub, finished, caplog):
    config, folder = finished(hub__repo="sums", hub__checkpoints=True)
    weights = (folder.checkpoints / "checkpoint-3" / "adapter_model.safetensors").read_bytes()
    hub.accepts_uploads.clear()
    with tracking.Reporter(config, folder) as reporter:
        reporter.begin(0)
        reporter.log_checkpoint(3)
        shutil.rmtree(folder.checkpoints / "checkpoint-3")
        reporter.log_checkpoint(6)
        hub.accepts_uploads.set()
        reporter.publish()
    assert hub.repos["ada/sums"].files["checkpoints/checkpoint-3/adapter_model.safetensors"] == weights
    assert "checkpoint-6 is not pushed" in caplog.text


def test_a_checkpoint_that_fails_to_push_is_a_warning(hub, finished, caplog):
    hub.failures = {"/commit/": 500}
    with tracking.Reporter(*finished(hub__repo="sums", hub__checkpoints=True)) as reporter:
        reporter.begin(0)
        reporter.log_checkpoint(3)
        with pytest.raises(RunError, match="The push to ada/sums failed"):
            reporter.publish()
    assert "Pushing checkpoint-3 failed, and the run goes on: status 500" in caplog.text


def as_full_fine_tune(folder, model):
    for file in folder.path.glob("adapter_*"):
        file.unlink()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(model / name, folder.path)


def test_a_push_replaces_our_earlier_files_and_no_others(hub, finished, tiny, tmp_path):
    from transformers import AutoModelForCausalLM

    config, folder = finished(hub__repo="sums", hub__rollouts=True)
    publish(config, folder)
    repo = hub.repos["ada/sums"]
    repo.edit("notes.md", b"mine")
    repo.edit("sums.gguf", b"mine")
    as_full_fine_tune(folder, tiny())
    publish(*finished(hub__repo="sums", model__full_finetuning=True))
    assert not [name for name in repo.files if name.startswith(("adapter_", "rollouts", "report"))]
    assert repo.files["notes.md"] == repo.files["sums.gguf"] == b"mine"
    (tmp_path / "clone").mkdir()
    for name, content in repo.files.items():
        (tmp_path / "clone" / name).write_bytes(content)
    assert not hasattr(AutoModelForCausalLM.from_pretrained(tmp_path / "clone"), "peft_config")


def test_a_user_s_model_beside_our_adapter_is_neither_pushed_nor_deleted(hub, finished):
    hub.repos["ada/sums"] = repo = Repo(private=True, files={"model.safetensors": b"mine"})
    config, folder = finished(hub__repo="sums")
    (folder.path / "config.json").write_text("private")
    publish(config, folder)
    assert repo.files["model.safetensors"] == b"mine"
    assert "config.json" not in repo.files


@pytest.mark.parametrize("name", ["adapter_config.json", "tokenizer.json", "eval.json"])
@pytest.mark.parametrize("is_whole", [False, True])
def test_a_repo_with_a_user_s_file_in_the_way_is_refused(hub, finished, name, is_whole):
    hub.repos["ada/sums"] = repo = Repo(private=True, files={name: b"mine"})
    config, folder = finished(hub__repo="sums", model__full_finetuning=is_whole)
    with pytest.raises(UserError, match=f"holds {name}, which fastgrpo did not push"):
        tracking.check(config)
    with pytest.raises(RunError, match="did not push"):
        publish(config, folder)
    assert repo.files == {name: b"mine"}


def test_a_card_is_replaced_until_the_user_edits_it(hub, finished, caplog):
    config, folder = finished(hub__repo="sums")
    publish(config, folder)
    publish(*finished(hub__repo="other"))
    local, repo = folder.path / "README.md", hub.repos["ada/sums"]
    assert "ada/other" in local.read_text()
    assert "yours" not in caplog.text

    local.write_text(edited := local.read_text().replace("## Evaluation", "## Private notes"))
    repo.edit("README.md", b"mine")
    publish(config, folder)
    assert (local.read_text(), repo.files["README.md"]) == (edited, b"mine")
    assert b"## Evaluation" in repo.files["fastgrpo_card.md"]
    assert not any(b"Private notes" in content for content in repo.files.values())
    assert "is yours" in caplog.text


@pytest.mark.parametrize("edit", [("", ""), ("[More Information Needed]", "Ada"), ("- PEFT", "Ada\n- PEFT")])
def test_only_an_untouched_blank_card_gives_way(tiny, tmp_path, edit):
    from tests.export.models import make_adapter

    file = make_adapter(tmp_path, tiny()) / "README.md"
    file.write_text(file.read_text().replace(*edit, 1))
    save_card(file, "ours")
    assert (file.read_text() == "ours") == (edit == ("", ""))


@pytest.mark.parametrize("silent", ["whoami", "auth-check", "repos/create", "/tree/", "validate-yaml", "preupload"])
def test_a_hub_that_stays_silent_is_given_up_on(hub, finished, monkeypatch, silent):
    monkeypatch.setattr("fastgrpo.backends.hub._SECONDS", 0.5)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))  # between retries
    hub.repos["ada/sums"], hub.failures = Repo(private=True), {silent: None}
    config, folder = finished(hub__repo="sums")
    with pytest.raises(RunError, match="timed out"):
        tracking.check(config)
        publish(config, folder)


def test_what_a_trackio_space_needs_is_checked_and_said(hub, caplog):
    def check(space):
        caplog.clear()
        tracking.check(load_config(settings={"tracking.tool": "trackio", "tracking.space": space}))
        return caplog.text

    pytest.importorskip("trackio")
    for space, message in {"board": "needs a paid plan, which ada lacks", "grace/board": "for grace"}.items():
        with pytest.raises(UserError, match=message):
            check(space)
    assert "needs a paid plan" in check("engines/board")
    hub.is_pro = True
    assert "secret HF_TOKEN" in check("board")
    hub.is_pro, hub.spaces = False, {"ada/board"}
    assert check("board") == ""
    hub.failures = {"whoami": 503}
    assert "The run goes on" in check("board")
    hub.failures = {"auth-check/write": 403}
    with pytest.raises(UserError, match="does not let this login write"):
        check("board")
    hub.role = "read"
    with pytest.raises(UserError, match=r"tracking\.space: your token may only read"):
        check("board")
    assert "/api/repos/create" not in hub.requests


def test_the_card_states_the_measured_figures_and_escapes_names(tmp_path):
    task = TaskResult(
        n=200,
        base={"accuracy": 0.03, "reward": 0.1},
        trained={"accuracy": 0.56, "reward": 0.76},
        gain={"accuracy": Gain(0.53, (0.46, 0.6)), "reward": Gain(0.66, (0.6, 0.7))},
        ci95={"base": {"accuracy": (0.014, 0.064)}, "trained": {"accuracy": (0.491, 0.627)}},
        commonest_answer_rate=None,
        training_overlap=2,
        too_long=0,
        scorer_errors=0,
        category=None,
    )
    config = load_config(settings={"model.full_finetuning": True})
    card = ModelCard(model_card(config, "ada/sums", 30, EvalResult({"<b>a|b": task}), tmp_path))
    assert (card.data.base_model, card.data.library_name) == (config.model.name, "transformers")
    assert "| accuracy | 3.0% [1.4, 6.4] | 56.0% [49.1, 62.7] | +53.0 [+46.0, +60.0] |" in card.text
    assert "| reward | 0.100 | 0.760 | +0.660 [+0.600, +0.700] |" in card.text
    assert r"**\<b\>a\|b**, 200 held-out problems. The run trained on 2 of them." in card.text
    assert "was not evaluated" in model_card(config, "ada/sums", 30, None, tmp_path)


@given(st.lists(st.sampled_from(["a", "B", "7", "_", "-", ".", "/", " ", ".git"]), max_size=6).map("".join))
def test_repo_names_are_judged_as_the_client_judges_them(name):
    try:
        validate_repo_id(name)
    except HFValidationError:
        with pytest.raises(UserError, match=r"hub\.repo"):
            load_config(settings={"hub.repo": name})
    else:
        assert load_config(settings={"hub.repo": name}).hub.repo == name
