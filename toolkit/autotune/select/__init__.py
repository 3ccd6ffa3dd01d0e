"""Deciding: which configs are right, and which of them wins. None of it needs a GPU of its own."""
