"""What there is to tune: each kernel with its arguments, its variants and its space of configs."""
