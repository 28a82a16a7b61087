# Teaches a vision-language model to count, from rewards alone, on a CPU. docs/images.md has the measured result.
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, load_in_4bit: false}
lora: {rank: 16, alpha: 32}
task: {name: "../tasks/count_shapes.py:count_shapes", extract: last_number}
prompt: {style: none, system: Answer with a number.}
rollout: {prompts_per_step: 8, num_generations: 32, max_tokens: 8, temperature: 1.5}
train: {steps: 60, learning_rate: 2e-4, schedule: linear, warmup: 2, optimizer: adamw, micro_batch_tokens: 512}
