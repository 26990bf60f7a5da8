"""Hugging Face checkpoints in and out, and upcycling."""
