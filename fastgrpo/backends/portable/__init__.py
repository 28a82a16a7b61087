"""transformers + PEFT, with every shared token computed once."""
