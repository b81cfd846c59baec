# An indexed Job of 4 pods with 8 GPUs each. An init container stages each pod's share before training starts.
#
#   shardtool reshard s3://bucket/raw s3://bucket/even --nodes 4 --ranks-per-node 8
#   kubectl apply -f examples/kubernetes_job.yaml
#
# The image needs shardtool, torch and this folder. The claim "checkpoints" must be one that all pods can write to.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # gives each pod a name, such as train-0.train
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed  # sets JOB_COMPLETION_INDEX, which `stage` takes for the node
  completions: 4
  parallelism: 4
  template:
    spec:
      subdomain: train
      restartPolicy: OnFailure  # The pod keeps its volume, so a restart fetches nothing.
      initContainers:
        - name: stage
          image: &image your-registry/trainer:latest
          command: [shardtool, stage, $(MANIFEST), --to, $(LOCAL)]
          env: &environment
            - {name: MANIFEST, value: "s3://bucket/even/manifest.json"}
            - {name: LOCAL, value: /data/staged}
            - {name: CHECKPOINT, value: /checkpoints/checkpoint.pt}
            - {name: NODES, value: "4"}
            - {name: RANKS_PER_NODE, value: "8"}
            - {name: MASTER_ADDR, value: train-0.train}
            - {name: MASTER_PORT, value: "29500"}
          volumeMounts:
            - {name: data, mountPath: /data}
      containers:
        - name: train
          image: *image
          # torchrun takes the pod's index, so that each pod trains on what it has staged.
          command:
            - bash
            - -c
            - >-
              exec torchrun --nnodes "$NODES" --node-rank "$JOB_COMPLETION_INDEX" --nproc-per-node "$RANKS_PER_NODE"
              --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT"
              examples/train_ddp.py "$MANIFEST" "$LOCAL" --checkpoint "$CHECKPOINT"
          env: *environment
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: data
          emptyDir: {}  # on the machine's own disk
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
        - name: shared-memory
          emptyDir: {medium: Memory}  # for the Loader's workers and NCCL
