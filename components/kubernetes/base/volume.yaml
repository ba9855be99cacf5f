# Holds the run directory and downloaded models. It needs a real file system, such as NFS or CephFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: elastic-opd
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
