# `serve deploy cluster/serve.yaml`. The args are the flags of `volcano-ray serve`.
# Other machines are refused unless VOLCANO_RAY_API_KEY is set where Ray was started.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # without this line, Serve listens on every address
  port: 8000
applications:
  - name: default
    import_path: volcano_ray.serve.app:build
    args:
      model: kaist-ai/volcano-7b
      device: cuda
      min_replicas: 0
