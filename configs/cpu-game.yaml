# Teaches a game of several turns on a CPU: a casual player's wins first, then GRPO.
# docs/training.md has the measured result.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, load_in_4bit: false}
lora: {rank: 16, alpha: 32}
task: guess_number
prompt: {system: Play the game.}
rollout: {prompts_per_step: 8, num_generations: 8, max_lag: 0}
warm_start: {steps: 16, batch_size: 16, learning_rate: 1e-3}
train: {steps: 30, learning_rate: 1e-4, optimizer: adamw}
