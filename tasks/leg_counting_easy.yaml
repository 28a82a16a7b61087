# How many legs a few animals have: recall, then multiply and add.
task:
  name: leg_counting
  label: leg_counting_easy  # names the run folder and the results
  params:
    min_animals: 1
    max_animals: 2  # kinds of animal
    min_instances: 1
    max_instances: 3  # animals of each kind
