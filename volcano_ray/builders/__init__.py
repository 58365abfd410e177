"""Training data and test sets from annotations."""
