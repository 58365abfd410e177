"""Any image-text model of transformers, in batches through its own `generate`."""
