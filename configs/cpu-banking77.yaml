# Teaches 77 intents from rewards alone, on a CPU. docs/training.md has the measured result.
model: {name: ibm-granite/granite-4.0-350m, load_in_4bit: false}
lora: {rank: 16, alpha: 32, targets: [attention]}
task: banking77
# Without examples, this model answers in sentences, and few groups have signal.
prompt: {shots: 6}
rollout: {prompts_per_step: 16, num_generations: 16, temperature: 1.2, max_lag: 0}
train: {steps: 40, learning_rate: 1e-3, schedule: constant, warmup: 2, optimizer: adamw, micro_batch_tokens: 512}
