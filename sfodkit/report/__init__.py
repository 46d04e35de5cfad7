"""Annotated images, plots and self-contained HTML reports."""
