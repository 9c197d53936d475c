"""What other libraries need to train and save a rewritten model."""
