"""LoRA adapters as peft saves them, merged into their base model while it loads."""
