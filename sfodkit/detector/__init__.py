"""Utilities shared by all adapters: hooks, head pruning, batch norm folding, score scales and Hugging Face loading."""
