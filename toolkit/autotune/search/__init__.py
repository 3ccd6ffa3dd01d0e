"""The search: which config to compile and time next, and the store of what has been tried."""
