# The gpu recipe at the lower rate that Unsloth advises for GRPO.
model: {name: Qwen/Qwen2.5-1.5B-Instruct, load_in_4bit: true}
lora: {rank: 64, alpha: 64}
task: {name: chain_sum, params: {}}
prompt: {style: think}
rollout: {prompts_per_step: 4, max_tokens: 512, max_lag: 5}
train: {steps: 250, learning_rate: 5e-6, optimizer: adamw_8bit}
warm_start: {learning_rate: 2e-4}
