# A standing cluster: a CPU head, GPU workers and a training node, which scale from zero. Fill in REGISTRY.
# It needs a ReadWriteMany claim named volcano-ray-shared. docs/cluster.md has the steps.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: volcano-ray
spec:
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
              - {name: VOLCANO_RAY_MAX_GPUS, value: "8"} # the workers' GPUs in all: keep it equal to maxReplicas
              - {name: VOLCANO_RAY_TRAINING_GPUS, value: "8"} # likewise, for the group `training`
              - {name: NVIDIA_VISIBLE_DEVICES, value: void} # so that the head claims no GPU of its node
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: shared, mountPath: /mnt/shared}
              - {name: shared, mountPath: /root/volcano-ray/runs, subPath: runs}
        volumes:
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
              resources:
                limits: {cpu: "7", memory: 48Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: shared, mountPath: /mnt/shared}
                - {name: shared, mountPath: /root/volcano-ray/runs, subPath: runs}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: volcano-ray-shared}
    - groupName: training # eight linked GPUs of 40 GB or more. Only `train` asks for this resource
      replicas: 0
      minReplicas: 0
      maxReplicas: 1
      labels: {kept-for: training} # which other jobs avoid
      rayStartParams:
        resources: '"{\"training\": 8}"'
      template:
        spec:
          restartPolicy: Never
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: REGISTRY/volcano-ray:0.1.0
              resources:
                limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
              volumeMounts:
                - {name: shared, mountPath: /mnt/shared}
                - {name: shared, mountPath: /root/volcano-ray/runs, subPath: runs}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: volcano-ray-shared}
