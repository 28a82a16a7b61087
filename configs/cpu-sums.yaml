# Teaches arithmetic on a CPU: a few worked examples show the layout, and GRPO does the rest.
# tasks/chain_sum.yaml names this recipe. docs/training.md has the measured result.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, load_in_4bit: false}
lora: {rank: 16, alpha: 32}
task:
  name: chain_sum
  params: {min_terms: 4, max_terms: 4, min_digits: 1, max_digits: 1}
  extract: last_number
# For this model, tags would make each completion half as long again.
prompt: {style: none, system: Work step by step.}
# A sum can only be learnt once it is sampled right. Hot, large groups find it, and their common tokens cost nothing more.
rollout: {prompts_per_step: 8, num_generations: 16, max_tokens: 36, temperature: 1.3, steps_ahead: 2}
warm_start: {steps: 12, batch_size: 4, examples: 48, learning_rate: 7e-4}
# At a constant rate, more --steps go on with the same run.
train: {steps: 90, learning_rate: 2e-4, schedule: constant, warmup: 2, optimizer: adamw, micro_batch_tokens: 512}
