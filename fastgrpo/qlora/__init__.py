"""GRPO over the QLORA line protocol: a driver in any language supplies prompts and rewards."""
