"""Decoding and writing of images and videos, and directory walking."""
