"""Checking and timing the expert layer on this machine."""
