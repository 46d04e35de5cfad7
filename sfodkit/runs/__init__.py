"""Run directories, caches, recipes and source models, shared by training and probes."""
