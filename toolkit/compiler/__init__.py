"""The one way to compile: a `Call`, under a `Plan`, in a place, with observers. See docs/architecture.md."""
