"""Fine-tuning on Ray Train with DeepSpeed ZeRO-3."""
