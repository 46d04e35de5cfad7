"""The trainer and its components, independent of any adaptation method."""
