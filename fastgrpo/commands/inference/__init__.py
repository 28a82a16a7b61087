"""Uses a trained model on new prompts, with its run's own prompt, stops and tools."""
