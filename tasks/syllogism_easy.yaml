# Whether a conclusion follows from its premises: Yes or No.
task:
  name: syllogism
  label: syllogism_easy  # names the run folder and the results
  params:
    invalid_ratio: 0.5  # above the default of 0.3, so that always saying Yes pays less
