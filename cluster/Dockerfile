# From the checkout's root: docker build -f cluster/Dockerfile -t REGISTRY/volcano-ray:0.1.0 .
# One image serves the head and the workers. torch's wheels bring their own CUDA libraries.
FROM python:3.14-slim

# Triton builds its launcher with gcc. KubeRay's probes use wget, and Ray's launcher rsync and ssh.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/volcano-ray
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY volcano_ray volcano_ray
COPY jobs jobs
# boto3 is for Ray's autoscaler on AWS.
RUN pip install --no-cache-dir --constraint constraints.txt ".[demo,serve,train]" boto3

# Ray's launcher passes no --gpus, so without these NVIDIA's runtime gives the container no GPU.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not add it to the search paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
# Ray would run its workers at nice 15, where any other busy process starves them.
ENV RAY_worker_niceness=0
ENV HF_HOME=/mnt/shared/huggingface \
    RAY_USAGE_STATS_ENABLED=0
