apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - volume.yaml
  - etcd.yaml
  - job.yaml
  - network-policy.yaml
configMapGenerator:
  - name: elastic-opd
    files:
      - train.toml
images:
  - name: elastic-opd
    newName: elastic-opd # where you pushed the image
    newTag: latest
