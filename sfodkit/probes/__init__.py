"""Interventions that measure a detector's context bias: its reliance on backgrounds."""
