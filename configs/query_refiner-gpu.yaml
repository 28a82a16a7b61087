# Full fine-tuning with the prompt and rewards of tasks/query_refiner.yaml, on a Hub dataset.
# Needs the wandb extra.
model: {name: Qwen/Qwen2.5-0.5B-Instruct, full_finetuning: true, load_in_4bit: false}
task:
  preset: query_refiner
  data: krogoldAI/rag-ambiguous-queries
  prompt_column: questions
  size: 3000
rollout: {prompts_per_step: 4, max_tokens: 512, temperature: 0.7}
train: {epochs: 1, learning_rate: 5e-6, schedule: cosine, warmup: 50, optimizer: adamw}
tracking: {tool: wandb, project: query_refiner}
