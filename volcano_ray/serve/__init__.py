"""The OpenAI-compatible API on Ray Serve. A Serve config names `volcano_ray.serve.app:build`."""
