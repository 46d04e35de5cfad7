"""The default method: it profiles the target, derives a schedule, self-trains and selects a model."""
