apiVersion: batch/v1
kind: Job
metadata:
  name: elastic-opd
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: node
          env:
            - name: PET_NPROC_PER_NODE
              value: gpu
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm} # NCCL needs more than the default 64 MB
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}
