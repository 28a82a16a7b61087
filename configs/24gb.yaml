# A 24 GB card, such as an L4, A10 or RTX 4090. In 16 bits the weights would take 14 GiB, and leave too little for the rollouts.
model: {name: Qwen/Qwen2.5-7B-Instruct, load_in_4bit: true, max_seq_length: 1536}
lora: {rank: 64, alpha: 64}
task: {name: chain_sum, params: {}}
prompt: {style: think}
rollout: {prompts_per_step: 8, max_tokens: 768, max_lag: 5}
train: {steps: 250, learning_rate: 1e-5, optimizer: adamw_8bit}
warm_start: {learning_rate: 2e-4}
