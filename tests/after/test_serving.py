"""The commands under "Serving" in docs/models.md, with the real llama-server."""

from openai import OpenAI

import fastgrpo
from fastgrpo.export import export_model
from tests.export.llama_cpp import llama_server, needs_llama_cpp
from tests.tiny import quick_settings


@needs_llama_cpp
def test_a_served_export_answers_a_bare_question_as_generate_does(tiny, tmp_path):
    rows = [{"question": f"What is {n} + 1?", "answer": "seven", "how": "so"} for n in range(12)]
    warm = {"warm_start__steps": 60, "warm_start__learning_rate": 0.01, "train__steps": 0, "lora__rank": 16}
    settings = quick_settings(tiny(), **warm, eval__size=0, prompt__style="think", prompt__system="Use the tags.")
    run = fastgrpo.train(task={"data": rows, "solution_column": "how"}, output=tmp_path / "run", settings=settings)
    (line,) = fastgrpo.generate(["What is 6 + 1?"], run.output)
    assert line["extracted"] == "seven"

    with llama_server(export_model(run.output, format="gguf", output=tmp_path / "model.gguf").output) as server:
        messages = [{"role": "user", "content": "What is 6 + 1?"}]
        assert "Use the tags." in server.call("/apply-template", messages=messages)["prompt"]
        reply = OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create(
            model="model", messages=messages, temperature=0, stop=["</answer>"], extra_body={"reasoning_format": "none"}
        )
    assert reply.choices[0].message.content + "</answer>" == line["completion"]
