# The defaults without an NVIDIA GPU: a small model, short answers and sums it can sometimes get right.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, load_in_4bit: false}
lora: {rank: 16, alpha: 32}
task:
  name: chain_sum
  params: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}
# This model writes no tags when asked to think first, and would then get no gradient.
prompt: {style: answer}
rollout: {prompts_per_step: 8, max_tokens: 16, max_lag: 0}
train: {steps: 100, learning_rate: 3e-4, optimizer: adamw}
warm_start: {learning_rate: 1e-3}
