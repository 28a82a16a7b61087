# How many ones a number has in binary. It suits prompt.style=think, where the model can write the bits out.
task:
  name: count_bits
  label: count_bits_easy  # names the run folder and the results
  params:
    min_n: 1
    max_n: 2000  # each number is one question, so keep well over 1000
