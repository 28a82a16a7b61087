"""A secret is planted wherever a user can give one, and is then sought in all that the commands write and send."""

import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from safetensors.torch import load

import fastgrpo
from fastgrpo.config import secrets, yaml_files
from fastgrpo.core import secrets as known
from fastgrpo.core.textfiles import append_records, read_records
from fastgrpo.export import export_model
from tests.compat.scripts import make
from tests.tiny import quick_settings
from tests.tracking.conftest import forget_wandb_settings
from tests.tracking.loopback_hub import TOKEN

MARK = "pLaNtEd"  # in every secret
ERROR = "the service said no"
VARIABLES = ("OPENAI_API_KEY", "WANDB_API_KEY", "ACME_SECRET")

CODE = f"""
import json, os, pathlib

FOLDER = pathlib.Path(__file__).parent

def complaint(given):
    environment = [os.environ[name] for name in {(*VARIABLES, "HF_TOKEN")}]
    written_here = ["ghp_{MARK}" + "a1" * 12, "https://example.test/?apikey={MARK}-url-in-code"]
    return f"{ERROR} in {{FOLDER}}: {{given}} {{environment}} {{written_here}}"

def grader(**given):
    (FOLDER / "received").write_text(json.dumps(given))
    def grade(completion_ids, trainer_state, log_extra, **_):
        if str(trainer_state.global_step) == os.environ.get("OUTAGE"):
            raise RuntimeError(complaint(given))
        log_extra("request", [str(given)] * len(completion_ids))
        return [sum(ids) % 7 / 7 for ids in completion_ids]
    return grade

class Game:
    resets = 0
    def __init__(self, **given):
        self.given = given
    def reset(self, seed):
        Game.resets += 1
        if Game.resets % 3 == 0:
            raise RuntimeError(complaint(self.given))
        return "Your move.", {{}}
    def step(self, text):
        return "", float(len(text) % 2), True, False, {{}}
"""


def secret(place):
    return f"{MARK}-{place}-7f3a"


def grader_args(api_key):
    return {
        "api_key": api_key,
        "client": {"token": secret("token"), "password": f"{MARK}1", "headers": {"Authorization": secret("header")}},
        "urls": [f"https://ada:{secret('userinfo')}@example.test/v1", f"https://example.test/?a=1&key={secret('q')}"],
        "shaped": f"sk-proj-{MARK}{'x9' * 10}",
        "copied": secret("ACME_SECRET"),
        "max_tokens": 5,
        "answer_key": "ground_truth",
    }


def recipe(project, api_key):
    reward = {"function": f"{project}/own.py:grader", "args": grader_args(api_key)}
    game = {"environment": f"{project}/own.py:Game", "params": {"access_token": secret("game")}}
    return {
        "task": {"mix": [game, {"name": "chain_sum", "rewards": [reward]}]},
        "prompt": {"template_args": {"search_api_key": secret("template")}},
    }


def unpacked(content):
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def files_in(*folders):
    return {str(file): file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file()}


def holding(texts, contents):
    return [(name, text) for name, content in contents.items() for text in texts if text.encode() in unpacked(content)]


def as_in_a_new_process():
    secrets._of_runs.clear()
    known._seen.clear()


@pytest.mark.usefixtures("offline")
def test_no_secret_is_written_shown_or_sent(hub, cli, tiny, tmp_path, monkeypatch, capfd):
    trackio = pytest.importorskip("trackio.utils")
    pytest.importorskip("wandb")
    pytest.importorskip("tensorboard")
    home = tmp_path / "ada-lovelace"
    project, out = home / "project", home / "out"
    run, script, base = out / "run", out / "script", shutil.copytree(tiny(), project / "base")
    monkeypatch.setattr(Path, "home", lambda: home)
    monkeypatch.setattr(sys, "orig_argv", ["python", str(project / "script.py"), secret("command")])
    for name in VARIABLES:
        monkeypatch.setenv(name, secret(name))
    (project / "own.py").write_text(CODE)
    (project / "prompts.txt").write_text("1 + 1\n")
    for name in ("first", "rotated"):
        (project / f"{name}.yaml").write_text(yaml_files.dump(recipe(project, secret(name))))
    shown = {}

    def command(*arguments, status=0):
        as_in_a_new_process()
        result = cli(*arguments)
        shown[f"command {len(shown)}, {arguments[0]}"] = (result.stdout + result.stderr).encode()
        assert result.returncode == status, result.stderr
        return result

    def train(name, tool, *more, status=0):
        small = {"rollout__max_tokens": 6, "rollout__num_generations": 2, "eval__size": 2, "train__save_every": 1}
        settings = quick_settings(base, train__steps=4, tracking__tool=tool, hub__repo="sums", **small)
        settings |= {"hub.checkpoints": True, "hub.rollouts": True, "prompt.template_args.token": secret("flag")}
        flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        return command("train", "--config", project / f"{name}.yaml", "--output", run, *flags, *more, status=status)

    def received():
        file = project / "received"
        given = json.loads(file.read_text())
        file.unlink()
        return given

    # A run is planned, fails on each tracker, goes on with a new key, and is pushed.
    server = f"rollout.servers=http://ada:{secret('vllm')}@localhost:9"
    assert "answer_key: ground_truth" in train("first", "wandb", "--dry-run", "--set", server).stdout
    for step, tool in enumerate(("wandb", "trackio", "tensorboard"), 1):
        monkeypatch.setenv("OUTAGE", str(step))
        assert ERROR in train("first", tool, status=1).stderr
    assert received() == grader_args(secret("first"))
    monkeypatch.delenv("OUTAGE")
    assert "Resuming from step 3" in train("rotated", "tensorboard").stderr
    assert received() == grader_args(secret("rotated"))
    assert any(ERROR in (line["error"] or "") for line in read_records(run / "rollouts.jsonl"))
    sent = {f"first push of {name}": content for name, content in hub.repos["ada/sums"].files.items()}

    # What needs no secret goes without, and the rest asks for it.
    command("report", run, "--output", out / "report.html")
    command("rollouts", run, "--json")
    command("export", run, "--format", "merged", "--output", out / "merged")
    refused = command("eval", "--adapter", run, status=2)
    assert "FASTGRPO_TASK_MIX_1_REWARDS_0_ARGS_API_KEY" in refused.stderr
    assert not (project / "received").exists()
    command("eval", "--adapter", run, "--task", project / "rotated.yaml")
    assert received() == grader_args(secret("rotated"))
    with monkeypatch.context() as environment:
        for variable in known.PLACEHOLDER.findall((run / "config.yaml").read_text()):
            environment.setenv(variable, secret(variable))
        command("eval", "--adapter", run)
        assert received()["api_key"] == secret("FASTGRPO_TASK_MIX_1_REWARDS_0_ARGS_API_KEY")
        command("generate", project / "prompts.txt", "--adapter", run, "--task", "chain_sum")
    for key in ("data", "environment"):
        url = f"https://ada:{secret('data')}@localhost:9/rows.csv?token={secret('rows')}"
        command("train", "--output", out / "refused", "--set", f"task.{key}={url}", status=2)

    # An earlier release stored the key, and showed it in its report.
    old = shutil.copytree(run, project / "old")
    stored = yaml_files.read_mapping(old / "config.yaml")
    game, sums = stored["task"]["mix"]
    game["params"], sums["rewards"][0]["args"] = {"access_token": secret("game")}, grader_args(secret("stored"))
    stored["prompt"]["template_args"] = {"search_api_key": secret("template")}
    stored["tracking"]["tool"] = None
    (old / "config.yaml").write_text(yaml_files.dump(stored))
    (old / "report.html").write_text(secret("stored"))
    command("report", old, "--output", out / "old.html")
    command("train", "--config", old / "config.yaml", "--output", old, "--set", "hub.repo=old")
    assert received() == grader_args(secret("stored"))

    # A TRL script.
    as_in_a_new_process()
    monkeypatch.setattr(sys, "argv", [str(project / "script.py"), "--token", secret("argument")])
    monkeypatch.setenv("WANDB_DIR", str(script))
    monkeypatch.delenv("HF_TOKEN")
    script.mkdir()
    forget_wandb_settings()
    given = {"hub_token": TOKEN, "model_init_kwargs": {"token": secret("init")}, "max_steps": 1, "save_steps": 1}
    given |= {"chat_template_kwargs": {"api_key": secret("kwargs")}, "report_to": ["tensorboard", "wandb", "trackio"]}
    trainer = make(base, script, push_to_hub=True, hub_model_id="script", trackio_static_space_id=False, **given)
    trainer.args.push_to_hub_token = secret("older name")
    trainer.train()
    trainer.save_model()
    sys.modules["wandb"].finish()
    assert trainer.args.hub_token == TOKEN
    shown["script"] = "".join(capfd.readouterr()).encode()

    for repo in ("sums", "old", "script"):
        files = hub.repos[f"ada/{repo}"].files
        assert load(files["adapter_model.safetensors"])
        sent |= {f"{repo}/{name}": content for name, content in files.items()}
    assert {"sums/rollouts.jsonl", "old/report.html", "sums/checkpoints/checkpoint-1/adapter_config.json"} <= {*sent}
    for pattern, count in {"*.wandb": 2, "events.out.*": 3, "*.html": 5}.items():
        files = list(out.rglob(pattern))
        assert len(files) >= count
        sent |= {str(file): file.read_bytes() for file in files}
    sent |= files_in(Path(trackio.TRACKIO_DIR), *out.glob("*/wandb/*/files"))
    for sign in ("Run stopped", "FASTGRPO_TASK_MIX_0_PARAMS_ACCESS_TOKEN", "FASTGRPO_MODEL_INIT_KWARGS_TOKEN"):
        places = " ".join(name for name, _ in holding([sign], sent))
        assert all(kind in places for kind in (".wandb", ".db", "events.out"))

    assert holding([MARK, TOKEN], files_in(out) | shown | sent) == []
    assert holding([home.name, str(tmp_path), ERROR], sent) == []
    # Among weights, any two bytes turn up by chance.
    assert holding(["~/"], {name: each for name, each in sent.items() if not name.endswith(".safetensors")}) == []


def test_the_users_key_in_the_data_is_in_no_file_of_the_run_or_its_export(tiny, tmp_path, monkeypatch):
    key = secret("data")
    monkeypatch.setenv("SHOP_API_KEY", key)
    rows = []
    for number in range(12):
        asked = [{"role": "system", "content": f"Use {key}."}, {"role": "user", "content": f"{number} and {key}?"}]
        rows.append({"messages": asked, "answer": str(number), "solution": f"By {key}, it is {number}."})
    append_records(tmp_path / "rows.jsonl", rows)
    task = {"data": str(tmp_path / "rows.jsonl"), "solution_column": "solution", "held_out": 4}
    small = {"rollout__max_tokens": 60, "rollout__num_generations": 2, "eval__size": 2}
    settings = quick_settings(tiny(), warm_start__steps=1, train__steps=1, prompt__shots=1, **small)
    out = tmp_path / "out"
    run = fastgrpo.train(task=task, output=out / "run", settings=settings | {"prompt.style": "think"}).output
    export_model(run, format="merged", output=out / "from-the-run")
    written = files_in(out)
    (run / "prompt.json").unlink()  # as an earlier release left it
    export_model(run, format="merged", output=out / "from-the-data")
    written |= files_in(out)

    assert holding([MARK], written) == []
    names = {Path(name).name for name, _ in holding([known.HIDDEN], written)}
    assert {"prompt.json", "examples.jsonl", "rollouts.jsonl", "chat_template.jinja"} <= names
