"""The decoder's operations in plain torch, tuned for a CPU. They run on any device."""
