"""Teach a language model to reason with GRPO."""
