# Count the shapes of one kind in a picture: "How many red circles are there?"
recipe: {cpu: cpu-shapes, gpu: gpu-shapes}
task:
  name: count_shapes.py:count_shapes
  # params: {max_count: 9, max_others: 7, lookalikes: true}
