# The job on CPUs. gpu/ has the same job on GPUs. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
