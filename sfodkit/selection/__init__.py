"""Label-free model selection on held-out images."""
