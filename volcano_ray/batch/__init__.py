"""Batch inference on Ray Data. Ray is imported on first use, after its environment is set."""

from volcano_ray.batch.cluster import connect
from volcano_ray.batch.dataset import answer

__all__ = ["answer", "connect"]
