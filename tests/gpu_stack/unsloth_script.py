"""A GRPO script as Unsloth's users write one. Only the import of the two classes is ours."""

from unsloth import FastLanguageModel  # isort: skip

import json
import sys
from pathlib import Path

from datasets import Dataset
from vllm import SamplingParams

from fastgrpo import GRPOConfig, GRPOTrainer

model, tokenizer = FastLanguageModel.from_pretrained(
    sys.argv[1], max_seq_length=256, load_in_4bit=True, fast_inference=True, max_lora_rank=8, gpu_memory_utilization=0.6
)
model = FastLanguageModel.get_peft_model(model, r=8, lora_alpha=16, use_gradient_checkpointing="unsloth")


def letters(completions, **kwargs):
    return [sum(map(str.isalpha, completion[0]["content"])) for completion in completions]


rows = [
    {"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"{n}?"}]} for n in range(9)
]
args = GRPOConfig(
    vllm_sampling_params=SamplingParams(
        top_p=1.0, top_k=-1, stop=[tokenizer.eos_token], include_stop_str_in_output=True
    ),
    learning_rate=1e-2,
    warmup_ratio=0.1,
    lr_scheduler_type="cosine",
    optim="adamw_8bit",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_prompt_length=128,
    max_completion_length=10,
    beta=0.001,
    max_steps=4,
    save_steps=4,
    report_to="none",
    output_dir="outputs",
)
trainer = GRPOTrainer(
    model=model, processing_class=tokenizer, reward_funcs=[letters], args=args, train_dataset=Dataset.from_list(rows)
)
trainer.train()

model.save_lora("saved_lora")
greedy = SamplingParams(temperature=0, max_tokens=10)
requests = (None, model.load_lora("saved_lora"))
texts = [model.fast_generate(["1?"], greedy, lora_request=each)[0].outputs[0].text for each in requests]


def two_turns(prompts, trainer):
    prompt_ids = trainer._tokenize_prompts(prompts)[0]
    _, first, first_logprobs, _ = trainer.vllm_generation.generate(prompt_ids, None, 1)
    contexts = [prompt + turn for prompt, turn in zip(prompt_ids, first, strict=True)]
    _, second, second_logprobs, _ = trainer.vllm_generation.generate(contexts, None, 1)
    logprobs = [[each[0] for each in one + two] for one, two in zip(first_logprobs, second_logprobs, strict=True)]
    completion_ids = [one + two for one, two in zip(first, second, strict=True)]
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": logprobs}


given = {"model": model, "processing_class": tokenizer, "reward_funcs": [letters], "args": args, "train_dataset": rows}
args.max_steps, args.output_dir = 2, "two_turns"
GRPOTrainer(**given, rollout_func=two_turns).train()
for folder, penalty in (("plain", 1.0), ("penalised", 0.2)):
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # training has left too little entropy for a penalty to lower
            weight.data.zero_()
    args.max_steps, args.output_dir = 1, folder
    args.vllm_sampling_params = SamplingParams(repetition_penalty=penalty)
    GRPOTrainer(**given).train()
Path("result.json").write_text(json.dumps({"history": trainer.state.log_history, "texts": texts}))
