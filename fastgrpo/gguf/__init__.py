"""The GGUF file format: models, adapters and tokenizers, to and from transformers'."""
