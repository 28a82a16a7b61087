"""Stock `vllm serve` processes: how to start one, how to talk to it, and how to do without one that fails."""
