"""What concerns the Ray cluster: connecting, resources, secrets and faults."""
