# count_shapes on a GPU: a vision-language model, and the task's hardest level. It has not been tuned.
model: {name: Qwen/Qwen2.5-VL-3B-Instruct}
task:
  name: ../tasks/count_shapes.py:count_shapes
  params: {max_count: 9, max_others: 7, lookalikes: true}
lora: {rank: 32, alpha: 64}
rollout: {max_tokens: 256}
train: {save_minutes: 5} # the notebook takes this recipe, on machines that vanish
