# Find who likes or dislikes something in a few statements. It needs reading and no arithmetic.
task:
  name: needle_haystack
  label: needle_haystack_easy  # names the run folder and the results
  params:
    min_num_statements: 2
    max_num_statements: 5  # the default is 100
