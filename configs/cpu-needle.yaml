# Teaches a task and not only its tags, in minutes on a CPU: find who said what in a few statements.
# docs/training.md has the measured result.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, load_in_4bit: false}
lora: {rank: 16, alpha: 32, targets: [attention]}
task:
  name: needle_haystack
  params: {min_num_statements: 3, max_num_statements: 6}
prompt: {style: answer}
rollout: {prompts_per_step: 4, num_generations: 16, max_tokens: 16, max_lag: 0}
train: {steps: 60, learning_rate: 1e-3, warmup: 0, optimizer: adamw}
