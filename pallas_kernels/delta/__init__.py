"""The gated delta rule over trees: the mixer of Qwen3.5's and Ling-3.0's linear layers."""
