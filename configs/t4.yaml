# A 16 GB card, such as Colab's T4. It has no bfloat16, so model.dtype=auto takes float16.
model: {name: Qwen/Qwen2.5-1.5B-Instruct, load_in_4bit: true, max_seq_length: 1024}
lora: {rank: 32, alpha: 64}
task: {name: chain_sum, params: {}}
prompt: {style: think}
rollout: {prompts_per_step: 4, max_tokens: 512, max_lag: 5}
# These machines vanish without notice, so save often.
train: {steps: 250, learning_rate: 1e-5, optimizer: adamw_8bit, save_minutes: 5}
warm_start: {learning_rate: 2e-4}
