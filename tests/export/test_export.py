import shutil
from contextlib import closing

import gguf
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, BitsAndBytesConfig

import fastgrpo
from fastgrpo import RunError, UserError
from fastgrpo.export import export_model, formats
from fastgrpo.gguf import layout
from fastgrpo.gguf.model import unpacked
from fastgrpo.runs.checkpoints import Checkpoints
from fastgrpo.runs.folder import RunFolder
from tests.export.models import distance, encode, load, logits, make_adapter, make_model
from tests.tiny import quick_settings
from tests.tracking.loopback_hub import Repo

FORMATS = ["merged", "gguf-lora", "gguf"]


def test_merged_model_of_the_newest_run_acts_like_the_trained_one(cli, trained_run, tiny, tmp_path):
    done = cli("export", trained_run.output.parent, "--format", "merged", "--output", tmp_path / "new/merged")
    assert done.returncode == 0
    assert done.stdout.startswith(f"Wrote {tmp_path / 'new/merged'}\n")
    merged, ids = tmp_path / "new/merged", encode(tiny())
    trained = logits(load(tiny(), trained_run.output), ids)
    assert distance(logits(load(merged), ids), trained) < 0.005 < distance(logits(load(tiny()), ids), trained)
    assert {tensor.dtype for tensor in load_file(merged / "model.safetensors").values()} == {torch.float16}
    assert AutoTokenizer.from_pretrained(merged).chat_template
    assert [path.name for path in merged.parent.iterdir()] == ["merged"]


def test_modelfile_prompts_as_the_run_did(trained_run, tmp_path):
    result = export_model(trained_run.output, format="gguf", output=tmp_path / "sums.gguf")
    text = result.modelfile.read_text()
    assert result.modelfile == tmp_path / "sums.Modelfile"
    assert text.startswith('FROM "./sums.gguf"\n')
    assert "{{ if $last }}<|im_end|>\n<|im_start|>assistant\n<answer>{{ else }}" in text
    assert 'PARAMETER stop "<|im_end|>"\nPARAMETER stop "</answer>"\n' in text


def as_run(adapter, folder, **config):
    shutil.copytree(adapter, folder)
    (folder / "config.yaml").write_text(yaml.safe_dump({"format_version": 1, **config}))
    return folder


def test_modelfile_has_the_run_s_stops_and_template_arguments_and_names_what_it_lacks(family, tmp_path, capfd):
    base, adapter = family()
    run = as_run(
        adapter,
        tmp_path / "run",
        model={"name": str(base)},
        task={"data": "gone.csv", "prompt_template": "Q: {{ body }} {{ question }}"},
        prompt={"style": "none", "shots": 2, "template_args": {"mood": "calm"}},
        rollout={"stop": ["\n\nQuestion:", 'a "b"\\', '"""']},
    )
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.role }}", "{{ m.role }}[{{ mood }}]")
    tokenizer.save_pretrained(run)
    text = export_model(run, format="gguf", output=tmp_path / "m.gguf").modelfile.read_text()
    assert 'PARAMETER stop "\n\nQuestion:"\nPARAMETER stop """a "b"\\"""\nPARAMETER repeat' in text
    assert all(f"{role}[calm]" in text for role in ("system", "user", "assistant"))
    assert "[]" not in text
    warnings = capfd.readouterr().err
    assert all(name in warnings for name in ("prompt.shots", "task.prompt_template", "PARAMETER stop is left out"))


def test_instructions_stay_text_in_the_modelfile(family, tmp_path):
    base, adapter = family("llama3")
    prompt = {"style": "none", "system": 'Say """{{ .Prompt }}"""'}
    run = as_run(adapter, tmp_path / "run", model={"name": str(base)}, prompt=prompt)
    text = export_model(run, format="gguf", output=tmp_path / "m.gguf").modelfile.read_text()
    assert "Say " in text
    assert text.count('"""') == 2
    assert "{{ .Prompt }}" not in text
    assert "<s>" not in text


@pytest.mark.parametrize("format", ["merged", "gguf"])
def test_an_adapter_trained_in_4bit_is_merged_into_the_rounded_weights(family, format, tmp_path):
    base, adapter = family()
    run = as_run(adapter, tmp_path / "run", model={"name": str(base), "load_in_4bit": True})
    rounding = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    ids = encode(base)
    rounded = logits(load(base, adapter, quantization_config=rounding, device_map="cpu"), ids)
    original = logits(load(base, adapter), ids)
    assert distance(original, rounded) > 0.15
    for original_base, expected in [(False, rounded), (True, original)]:
        path = tmp_path / str(original_base)
        export_model(run, format=format, output=path, original_base=original_base)
        merged = load(path if format == "merged" else unpacked(path))
        assert distance(logits(merged, ids), expected) < 0.04  # on some CPUs bitsandbytes computes in bfloat16


def test_an_adapter_can_be_merged_into_a_gguf_base(family, tmp_path):
    base, adapter = family("llama3")
    file = export_model(base, format="gguf", precision="q8_0", output=tmp_path / "base.gguf").output
    export_model(adapter, model=file, format="merged", output=tmp_path / "merged")
    ids = encode(base)
    assert distance(logits(load(tmp_path / "merged"), ids), logits(load(unpacked(file), adapter), ids)) < 0.005


def test_a_full_fine_tune_is_exported_and_not_its_base(family, tmp_path):
    base, adapter = family()
    tuned = load(base, adapter).merge_and_unload()
    tuned.save_pretrained(tmp_path / "weights")
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "weights")
    run = as_run(tmp_path / "weights", tmp_path / "run", model={"name": str(base), "full_finetuning": True})
    result, ids = export_model(run, format="gguf", output=tmp_path / "tuned.gguf"), encode(base)
    assert result.error < result.effect / 10
    assert distance(logits(load(unpacked(result.output)), ids), logits(tuned, ids)) < 0.005
    with pytest.raises(UserError, match="no adapter to export"):
        export_model(run, format="gguf-lora", output=tmp_path / "lora.gguf")
    orphan = as_run(tmp_path / "weights", tmp_path / "orphan", model={"name": "/gone", "full_finetuning": True})
    assert export_model(orphan, format="merged", output=tmp_path / "merged").effect is None


@pytest.mark.parametrize("format", ["gguf", "gguf-lora"])
def test_a_wrong_conversion_is_caught_and_the_old_file_stays(family, format, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "to_gguf_rows", lambda name, weights, shape: weights)
    (tmp_path / "model.gguf").write_text("old")
    with pytest.raises(RunError, match="off the trained model"):
        export_model(family("llama3")[1], format=format, output=tmp_path / "model.gguf", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_wrong_conversion_is_caught_before_quantising(family, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "to_gguf_rows", lambda name, weights, shape: weights)
    with pytest.raises(RunError, match="off the trained model"):
        export_model(family("llama3")[1], format="gguf", precision="q8_0", output=tmp_path / "model.gguf")


def test_a_full_fine_tune_that_rounding_erases_is_caught(tiny, tmp_path):
    settings = quick_settings(tiny(), model__full_finetuning=True, train__learning_rate=1e-7, eval__size=0)
    run = fastgrpo.train("cpu", output=tmp_path / "run", settings=settings)
    with pytest.raises(RunError, match="erases the training"):
        export_model(run.output, format="merged", precision="bf16", output=tmp_path / "merged")


def test_training_that_rounding_erases_is_caught(family, tmp_path):
    faint = make_adapter(tmp_path / "faint", family()[0], strength=1e-5)
    with pytest.raises(RunError, match="erases the training"):
        export_model(faint, format="merged", precision="bf16", output=tmp_path / "merged")
    result = export_model(faint, format="gguf-lora", output=tmp_path / "lora.gguf")
    assert result.error < result.effect / 10


@pytest.mark.parametrize("format", FORMATS)
def test_a_broken_adapter_is_not_exported(family, format, tmp_path):
    file = shutil.copytree(family()[1], tmp_path / "adapter") / "adapter_model.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(file).items()}, file)
    with pytest.raises((RunError, UserError)):
        export_model(file.parent, format=format, output=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


def test_a_full_disk_is_one_message(family, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(formats, "pack", fail)
    with pytest.raises(RunError, match="No space left"):
        export_model(family()[1], format="gguf", output=tmp_path / "out.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_is_replaced_only_when_asked(family, format, tmp_path):
    arguments = {"format": format, "output": tmp_path / "out"}
    export_model(family()[1], **arguments)
    with pytest.raises(UserError, match="already exists"):
        export_model(family("llama3")[1], **arguments)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    before = [file.read_bytes() for file in files]
    export_model(family("llama3")[1], **arguments, overwrite=True)
    assert [file.read_bytes() for file in files] != before


@pytest.mark.parametrize("format", FORMATS)
def test_replaced_and_scratch_weights_take_no_room_in_a_trash(family, format, tmp_path, trash):
    for _ in range(2):
        result = export_model(family()[1], format=format, output=tmp_path / "out", overwrite=True)
    assert trash
    assert sum(trash) <= (result.modelfile.stat().st_size if result.modelfile else 0) + 100  # tempfile's probe


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_overwrite_spares_the_inputs(family):
    base, adapter = family()
    for output in (base, adapter, adapter.parent):
        with pytest.raises(UserError, match="would replace"):
            export_model(adapter, format="merged", output=output, overwrite=True)


@pytest.mark.parametrize("name", ["api_token.txt", "README.md", "model_old.safetensors", "vocab.txt", "a/config.json"])
def test_overwrite_refuses_a_folder_with_a_user_s_file(family, tmp_path, name):
    output = export_model(family()[1], format="merged", output=tmp_path / "out").output
    (output / name).parent.mkdir(exist_ok=True)
    (output / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"such as {name}"):
        export_model(family()[1], format="merged", output=output, overwrite=True)
    assert contents(tmp_path) == before


def test_overwrite_sets_aside_a_model_that_is_not_ours_or_was_edited(family, tmp_path, capfd):
    base, adapter = family()
    output = shutil.copytree(base, tmp_path / "out")
    export_model(adapter, format="merged", output=output, overwrite=True)
    (output / "chat_template.jinja").write_text("mine")
    for _ in range(2):
        export_model(adapter, format="merged", output=output, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.old", "out.old1"]
    assert contents(tmp_path / "out.old") == contents(base)
    assert (tmp_path / "out.old1/chat_template.jinja").read_text() == "mine"
    assert capfd.readouterr().err.count("so it is kept as") == 2


@pytest.mark.parametrize("format", ["gguf", "gguf-lora"])
def test_overwrite_sets_aside_a_user_s_file_and_an_edited_modelfile(family, format, tmp_path):
    output = tmp_path / "m.gguf"
    with closing(gguf.GGUFWriter(output, "llama")) as writer:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
    kept = {"m.gguf.old": output.read_bytes()}
    if modelfile := export_model(family()[1], format=format, output=output, overwrite=True).modelfile:
        modelfile.write_text(modelfile.read_text().replace("penalty 1", "penalty 2"))
        kept["m.Modelfile.old"] = modelfile.read_bytes()
    for _ in range(2):
        export_model(family()[1], format=format, output=output, overwrite=True)
    assert {file.name: file.read_bytes() for file in tmp_path.glob("*.old*")} == kept


def test_the_base_is_taken_at_the_revision_that_the_run_recorded(family, hub, tmp_path):
    base, adapter = family()
    newer = make_model(tmp_path / "newer", "qwen2", initializer_range=0.1)
    then, now = ({file.name: file.read_bytes() for file in folder.iterdir()} for folder in (base, newer))
    hub.repos["ada/base"] = Repo(private=False, files=now, history={"a" * 40: then})
    ids = encode(base)

    def export(name, revision, **options):
        run = as_run(adapter, tmp_path / name, model={"name": "ada/base"}, provenance={"model_revision": revision})
        return logits(load(export_model(run, format="merged", output=run / "merged", **options).output), ids)

    assert distance(export("pinned", "a" * 40), logits(load(base, adapter), ids)) < 0.005
    assert distance(export("newest", "a" * 40, model="ada/base"), logits(load(newer, adapter), ids)) < 0.005
    with pytest.raises(RunError, match="take the newest revision"):
        export("gone", "b" * 40)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "ggfu"], "Did you mean 'gguf'"),
        (["--format", "merged", "--precision", "q8_0"], "Choose from: f16, bf16"),
        (["--format", "gguf", "--precision", "q4_k_m"], "llama-quantize on PATH"),
        (["--format", "gguf", "--model", "/no/such/model"], "no model folder"),
    ],
)
def test_mistakes_get_one_message(cli, family, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setenv("PATH", "")
    done = cli("export", family()[1], "--output", tmp_path / "out", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


def test_other_architectures_merge_but_are_refused_as_gguf(tiny, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", tiny("gemma2"))
    for format in ("gguf", "gguf-lora"):
        with pytest.raises(UserError, match=r"Llama, Qwen2 and Qwen3.*gemma2.*--format merged"):
            export_model(adapter, format=format, output=tmp_path / "out")
    result = export_model(adapter, format="merged", output=tmp_path / "out")
    assert result.error < result.effect / 10


@pytest.mark.parametrize("extra", [{"use_dora": True}, {"target_modules": ["q_proj", "lm_head"]}])
def test_what_a_gguf_adapter_cannot_hold_can_still_be_merged(family, extra, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", family()[0], **extra)
    with pytest.raises(UserError, match="Use --format gguf"):
        export_model(adapter, format="gguf-lora", output=tmp_path / "out.gguf")
    result = export_model(adapter, format="gguf", output=tmp_path / "out.gguf")
    assert result.error < result.effect / 10


def test_overwrite_never_takes_a_checkpoint_for_an_export(family, tmp_path):
    base, adapter = family()
    checkpoints = Checkpoints(RunFolder(tmp_path))
    checkpoints.add(1, lambda folder: shutil.copytree(base, folder, dirs_exist_ok=True))
    before = contents(tmp_path)
    with pytest.raises(UserError, match=r"such as checksums\.json"):
        export_model(adapter, format="merged", output=checkpoints.newest_first()[0].path, overwrite=True)
    assert contents(tmp_path) == before
