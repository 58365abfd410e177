# The API on a cluster of its own. Fill in REGISTRY, and first make its key:
#   kubectl create secret generic volcano-ray-api --from-literal=key=$(openssl rand -hex 24)
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: volcano-ray-api
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: default
        import_path: volcano_ray.serve.app:build
        args:
          model: kaist-ai/volcano-7b
          device: cuda
          min_replicas: 1
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: REGISTRY/volcano-ray:0.1.0
              env:
                - &most {name: VOLCANO_RAY_MAX_GPUS, value: "8"} # the workers' GPUs in all: keep it equal to maxReplicas
                - &key
                  name: VOLCANO_RAY_API_KEY
                  valueFrom:
                    secretKeyRef: {name: volcano-ray-api, key: key}
                - {name: NVIDIA_VISIBLE_DEVICES, value: void} # so that the head claims no GPU of its node
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /mnt/shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: volcano-ray-shared}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: REGISTRY/volcano-ray:0.1.0
                env: [*most, *key]
                resources:
                  limits: {cpu: "7", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
