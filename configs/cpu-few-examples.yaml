# Only 64 worked examples, seen once, and then GRPO does the rest.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, load_in_4bit: false}
lora: {rank: 16, alpha: 32}
task:
  name: basic_arithmetic
  params:
    min_terms: 4
    max_terms: 6
    min_digits: 1
    max_digits: 1
    operators: ["+"]
    allow_parentheses: false
    allow_negation: false
prompt:
  style: think
  system: Work step by step in <think></think>, then answer in <answer></answer>.
# At 1, most mistakes are sampling noise. Lower, they are the ones that a greedy answer makes too.
rollout: {prompts_per_step: 8, max_tokens: 192, temperature: 0.6, max_lag: 0}
warm_start: {steps: 8, examples: 64, learning_rate: 1e-3}
train: {steps: 24, learning_rate: 1.5e-4, schedule: linear, warmup: 2, optimizer: adamw}
