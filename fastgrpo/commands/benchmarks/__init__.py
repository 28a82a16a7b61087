"""`fastgrpo eval --lm-eval`: base against trained on public benchmarks, by lm-evaluation-harness."""
