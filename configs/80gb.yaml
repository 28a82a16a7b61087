# An 80 GB card, such as an A100 or H100. There is room for 16-bit weights, which need no dequantising.
model: {name: Qwen/Qwen2.5-14B-Instruct, load_in_4bit: false, max_seq_length: 2048}
lora: {rank: 64, alpha: 64}
task: {name: chain_sum, params: {}}
prompt: {style: think}
# At this lag, vLLM decodes two steps' rollouts at once. The cache holds two at their longest, but not three.
rollout: {prompts_per_step: 12, max_tokens: 1024, max_lag: 5}
train: {steps: 250, learning_rate: 1e-5, optimizer: adamw, micro_batch_tokens: 8192}
warm_start: {learning_rate: 2e-4}
