"""What the benchmarks share: joining answers, judging and statistics."""
