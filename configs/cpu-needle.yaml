# Teaches a task and not only its tags, in minutes on a CPU: find who said what in a few statements.
# docs/training.md has the measured result.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, load_in_4bit: false}
lora: {rank: 16, alpha: 32}
task:
  name: needle_haystack
  params: {min_num_statements: 3, max_num_statements: 6}
prompt: {style: answer}
rollout: {prompts_per_step: 8, max_tokens: 16}
train: {steps: 60, learning_rate: 3e-4, optimizer: adamw}
eval: {every: 0}
