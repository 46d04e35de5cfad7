"""Images synthesised from the source model, for the replay loss and for measuring retention."""
