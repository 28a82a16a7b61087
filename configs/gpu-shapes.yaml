# count_shapes on a GPU: the usual defaults, with a vision-language model.
model: {name: Qwen/Qwen2.5-VL-3B-Instruct}
task: {preset: count_shapes}
