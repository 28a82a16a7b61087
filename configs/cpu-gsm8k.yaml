# Trains on grade-school word problems from rewards alone, in over an hour on a CPU.
# docs/training.md has the measured result.
model: {name: ibm-granite/granite-4.0-350m, load_in_4bit: false}
lora: {rank: 16, alpha: 32}
task: gsm8k
rollout: {prompts_per_step: 8, num_generations: 8, max_tokens: 256, temperature: 0.8, max_lag: 0}
train: {steps: 80, learning_rate: 4e-5, schedule: linear, warmup: 2, optimizer: adamw, kl_every: 0}
eval: {size: 1319, every: 40}
