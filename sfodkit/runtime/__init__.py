"""Devices, precision, transfers, processes, logging and file access."""
