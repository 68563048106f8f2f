"""A smaller language model with the same tokenizer, as a drafter."""
