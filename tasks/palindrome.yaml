# Write a palindrome on a theme. To make a task of your own, copy this file with the two that it names.
task:
  name: palindrome
  data: palindrome.csv # model-written; the reward receives its theme column by name
  rewards: ["palindrome.py:palindrome"]
prompt:
  style: none
  system: >-
    You write palindromes: phrases that read the same in both directions, such as "Never odd or even".
    Reply with the palindrome alone.
rollout: {max_tokens: 128}
