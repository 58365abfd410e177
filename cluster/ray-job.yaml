# POPE on the cluster of ray-cluster.yaml. To resume the run, delete the job and apply it again.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: volcano-ray-pope
spec:
  clusterSelector:
    ray.io/cluster: volcano-ray
  entrypoint: python /opt/volcano-ray/jobs/eval_pope.py --device cuda --out /mnt/shared/runs/pope
