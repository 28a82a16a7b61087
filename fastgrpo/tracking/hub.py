"""Pushes checkpoints and the finished run to the Hugging Face Hub. The client finds the token itself."""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from glob import escape
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

import huggingface_hub as hf  # its parts load on first use

from fastgrpo.backends.hub import time_limit
from fastgrpo.config import Config
from fastgrpo.config.tracking import HubConfig
from fastgrpo.core import RunError, UserError, disk, manifest
from fastgrpo.evaluation.report import write_report
from fastgrpo.evaluation.results import EvalResult
from fastgrpo.runs import RunFolder
from fastgrpo.runs.folder import STEP
from fastgrpo.tracking.card import model_card, save_card
from fastgrpo.tracking.outgoing import make_public

log = logging.getLogger(__name__)

_RUN_FILES = ("config.yaml", "metrics.jsonl", "warm_start.jsonl", "validation.jsonl", "eval.json", STEP)
_DATA_FILES = ("rollouts.jsonl", "report.html")
_CARD = "README.md"
_SPARE_CARD = "fastgrpo_card.md"


def check(config: Config) -> None:
    hub = config.hub
    if not hub.repo:
        if hub.checkpoints or hub.rollouts:
            log.warning("Nothing is pushed to the Hub, because hub.repo is not set.")
        return
    with _explaining_refusals("hub.repo", hub.repo):
        _, name = _log_in("hub.repo", hub.repo)
        if hf.HfApi().repo_exists(name):  # or else it is created before the first step
            _check_privacy(hub, name)
            hf.HfApi().auth_check(name, write=True)
            _check_files(name, _run_files(config))


def check_space(space: str) -> None:
    """Refuse a Trackio Space that this login can neither create nor write to. Trackio would only log locally."""
    with _explaining_refusals("tracking.space", space):
        account, name = _log_in("tracking.space", space)
        if hf.HfApi().repo_exists(name, repo_type="space"):
            hf.HfApi().auth_check(name, repo_type="space", write=True)
            return
    owner = name.partition("/")[0].lower()
    remedy = "Unset tracking.space, and view the run with `trackio show`."
    if owner not in [member["name"].lower() for member in (account, *account.get("orgs", ()))]:
        raise UserError(f"tracking.space: {account['name']} cannot create a Space for {owner}. {remedy}")
    if owner == account["name"].lower() and account.get("isPro") is False:
        raise UserError(f"tracking.space: a new Space needs a paid plan, which {account['name']} lacks. {remedy}")
    log.warning(
        "Trackio will create the Space %s, which needs a paid plan, and store your Hugging Face token in it as the "
        "secret HF_TOKEN. Whoever may write to the Space can get at that token, so prefer a fine-grained one.",
        name,
    )


def _log_in(key: str, repo: str) -> tuple[dict[str, Any], str]:
    """Return the account, if it may write, and the repository's OWNER/NAME. `key` is the setting that names it."""
    if hf.is_offline_mode():
        raise UserError(f"{key}: HF_HUB_OFFLINE forbids an upload. Unset one of the two.")
    if not hf.get_token():
        raise UserError(f"{key} needs a Hugging Face login: run `hf auth login`, or set HF_TOKEN.")
    account = hf.HfApi().whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError(f"{key}: your token may only read. Log in with one that may write.")
    return account, repo if "/" in repo else f"{account['name']}/{repo}"


def _check_privacy(hub: HubConfig, name: str) -> None:
    if hub.private and not hf.HfApi().model_info(name).private:
        raise UserError(f"hub.repo: {name} is public. Set hub.private=false to push to it, or choose another.")


def _weight_files(config: Config) -> tuple[str, ...]:
    adapter = manifest.ADAPTER_FILES + manifest.PROCESSOR_FILES
    weights = manifest.MODEL_FILES if config.model.full_finetuning else adapter
    return weights + manifest.TOKENIZER_FILES


def _run_files(config: Config) -> tuple[str, ...]:
    return _weight_files(config) + _RUN_FILES + (_DATA_FILES if config.hub.rollouts else ())


def _check_files(name: str, patterns: Sequence[str], place: str = "") -> tuple[set[str], set[str]]:
    """Return the files under `place` that we pushed, and all others. Refuse if one of those is in a push's way."""
    ours: set[str] = set()
    foreign: set[str] = set()
    for file in hf.HfApi().list_repo_tree(name, recursive=True, expand=True):
        if isinstance(file, hf.RepoFile) and file.path.startswith(place):
            is_ours = file.last_commit and manifest.OUR_COMMIT.fullmatch(file.last_commit.title)
            (ours if is_ours else foreign).add(file.path.removeprefix(place))
    for path in sorted(foreign):
        # A user's adapter is in the way of a whole model too, since it would be loaded in the model's place.
        if manifest.matches(path, (*patterns, *manifest.ADAPTER_FILES)):
            raise UserError(
                f"hub.repo: {name} holds {place}{path}, which fastgrpo did not push. "
                "Delete it there, or choose another repository."
            )
    return ours, foreign


@contextmanager
def _explaining_refusals(key: str, name: str) -> Iterator[None]:
    try:
        with time_limit():
            yield
    except UserError:
        raise
    except Exception as error:
        reason = _reason(error)
        if getattr(getattr(error, "response", None), "status_code", None) in (400, 401, 403, 404):
            raise UserError(
                f"{key}: the Hub does not let this login write to {name} ({reason}). "
                "Check the name, and run `hf auth login` with a token that may write."
            ) from error
        raise RunError(f"Cannot reach {name} on the Hub ({reason}). Try again later, or set {key}=null.") from error


class Repository:
    """A run's model repository. A push replaces what we pushed before, and leaves every other file alone."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config = config
        self._folder = folder
        self._name = config.hub.repo or ""
        self._upload: Thread | None = None

    def create(self) -> None:
        with _explaining_refusals("hub.repo", self._name):
            self._name = hf.HfApi().create_repo(self._name, private=self._config.hub.private, exist_ok=True).repo_id
            _check_privacy(self._config.hub, self._name)

    def push_checkpoint(self, checkpoint: Path) -> None:
        """Upload the checkpoint's weights in the background. A failure is only a warning."""
        if self._upload and self._upload.is_alive():
            log.warning("%s is not pushed: the one before it is still on its way.", checkpoint.name)
            return
        # Links keep the files for the upload, should the checkpoint give way to a newer one meanwhile.
        snapshot = disk.partial_path(self._folder.path)
        try:
            shutil.copytree(checkpoint, snapshot, ignore=shutil.ignore_patterns("*.pt"), copy_function=_link)
        except OSError as error:
            log.warning("Pushing %s failed, and the run goes on: %s", checkpoint.name, _reason(error))
            disk.delete(snapshot)
            return
        self._upload = Thread(target=self._push_snapshot, args=(snapshot, checkpoint.name), daemon=True)
        self._upload.start()

    def push_run(self, steps: int, evaluation: EvalResult | None) -> None:
        path = self._folder.path
        if self._upload:
            self._upload.join()
        try:
            self.create()
            card = model_card(self._config, self._name, steps, evaluation, path)
            save_card(path / _CARD, card)
            with time_limit(), TemporaryDirectory(prefix="fastgrpo-") as scratch:
                self._push_with_card(Path(scratch), card, f"Train on {self._config.task.title} for {steps} steps")
        except Exception as error:
            raise RunError(
                f"The push to {self._name} failed: {_reason(error)}. The finished run is safe in {path}. "
                "The same command again retries the push, and trains nothing."
            ) from error
        log.info("Pushed to %s on the Hub.", self._name)

    def _push_with_card(self, scratch: Path, card: str, message: str) -> None:
        """Push from a folder of links, since the run folder's README.md may be the user's."""
        path = self._folder.path.resolve()
        patterns = _run_files(self._config)
        for file in chain.from_iterable(map(path.glob, patterns)):
            link = scratch / file.relative_to(path)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(file)
        report = scratch / self._folder.report.name
        if report.exists():  # an earlier release's shows every setting as it was given
            report.unlink()
            write_report([self._folder], report)
        ours, foreign = _check_files(self._name, patterns)
        card_name = _SPARE_CARD if _CARD in foreign else _CARD
        if card_name != _CARD:
            log.warning("%s has a %s of yours, so the model card is pushed as %s.", self._name, _CARD, card_name)
        if card_name not in foreign:
            (scratch / card_name).write_text(card, encoding="utf-8")
        earlier = {name for name in ours if not name.startswith("checkpoints/")}
        self._push(scratch, ["*"], "", earlier, message)

    def _push_snapshot(self, snapshot: Path, name: str) -> None:
        place = f"checkpoints/{name}/"
        patterns = _weight_files(self._config)
        try:
            with time_limit():
                ours, _ = _check_files(self._name, patterns, place)
                self._push(snapshot, patterns, place, ours, f"Add {name}")
        except Exception as error:
            log.warning("Pushing %s failed, and the run goes on: %s", name, _reason(error))
        finally:
            disk.delete(snapshot)

    def _push(self, folder: Path, patterns: Sequence[str], place: str, earlier: set[str], message: str) -> None:
        """Upload the files that match, and delete those of an `earlier` push that they do not replace."""
        make_public(folder)
        hf.HfApi().upload_folder(
            repo_id=self._name,
            folder_path=folder,
            allow_patterns=list(patterns),
            path_in_repo=place,
            delete_patterns=list(map(escape, earlier)) or None,
            commit_message=message,
        )


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has links
        shutil.copyfile(source, target)


def _reason(error: BaseException) -> str:
    if isinstance(error, UserError | RunError) and error.__cause__:
        error = error.__cause__
    response = getattr(error, "response", None)
    if response is not None:
        detail = getattr(error, "server_message", None) or response.reason_phrase
        return f"status {response.status_code}, {detail.rstrip('.')}"
    return " ".join(str(error).split()).rstrip(".")[:300] or type(error).__name__
