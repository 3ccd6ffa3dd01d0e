"""What defining, lowering and substituting ops needs from the dispatcher, Dynamo, Inductor and Triton."""
