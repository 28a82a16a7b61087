# Teaches 77 intents from rewards alone, on a CPU. docs/training.md has the measured result.
model: {name: ibm-granite/granite-4.0-350m, load_in_4bit: false}
lora: {rank: 16, alpha: 32}
task: banking77
# Without examples, this model answers in sentences, and few groups have signal.
prompt: {shots: 6}
# An intent is only learnt once it is sampled. Hot, large groups find rare ones, and equal samples cost nothing more.
rollout: {prompts_per_step: 32, num_generations: 32, temperature: 2.0, max_lag: 0}
# At 1e-3 the model is sure of its answers within three steps, and stops learning.
train: {steps: 40, learning_rate: 8e-5, schedule: linear, warmup: 1, optimizer: adamw, micro_batch_tokens: 512}
eval: {size: 3080, every: 10, validation_size: 200}
