import json
import shutil
import subprocess
import sys

from fastgrpo import notebook


def test_samples_show_a_model_s_text_as_text(trained_run, tmp_path, monkeypatch):
    run = shutil.copytree(trained_run.output, tmp_path / "run")
    records = [json.loads(line) for line in (run / "eval_problems.jsonl").read_text().splitlines()]
    for record in records:
        record["samples"][0]["completion"] = "<script>{{ 6 * 7 }}</script>\ud800"
    (run / "eval_problems.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    shown = []
    monkeypatch.setattr(notebook, "display", shown.append)
    notebook.show_samples(run)
    page = shown[0].data.encode()
    assert b"<script>" not in page
    assert page.count(b"&lt;script&gt;{{ 6 * 7 }}&lt;/script&gt;") == len(records)


def test_nothing_imports_transformers_before_unsloth_can(tmp_path):
    program = (
        "import sys, fastgrpo.notebook; fastgrpo.train; fastgrpo.notebook.LiveCurves('absent');"
        "sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0
