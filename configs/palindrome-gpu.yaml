# Full fine-tuning on tasks/palindrome.yaml. Needs the trackio extra.
model: {name: Qwen/Qwen2.5-0.5B-Instruct, full_finetuning: true, load_in_4bit: false}
task: palindrome
rollout: {prompts_per_step: 8, num_generations: 4, max_tokens: 128, temperature: 0.9}
train:
  algorithm: dapo
  scale_rewards: none
  beta: 0
  mask_truncated: true
  steps: 200
  learning_rate: 1e-6
  optimizer: adamw
tracking: {tool: trackio, project: palindrome}
