# Reach a target by using each of three numbers once. It needs search, so use a GPU and a model of 1.5B or more.
task:
  name: countdown
  label: countdown_easy  # names the run folder and the results
  params:
    min_numbers: 3
    max_numbers: 3  # 4 is much harder
    min_value: 1
    max_value: 20
    min_target: 5
    max_target: 60
prompt: {style: think}
rollout: {max_tokens: 512}
