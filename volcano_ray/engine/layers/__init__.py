"""The model's forward pass: vision tower, decoder and sampler."""
