"""Batch inference on Ray Data. Ray is imported on first use, after its environment is set."""

from volcano_ray.batch.dataset import answer
from volcano_ray.runtime.cluster import connect

__all__ = ["answer", "connect"]
