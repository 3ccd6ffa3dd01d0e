"""The one policy on what is close enough, and the distances that it is stated in."""
