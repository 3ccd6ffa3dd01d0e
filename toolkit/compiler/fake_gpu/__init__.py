"""What a forked child does in the place of a GPU: its decisions, and the ops and values that it would compute."""
