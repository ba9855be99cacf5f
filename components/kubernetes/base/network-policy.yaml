# The nodes of a job trust each other, and this etcd has no password, so nobody else may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: elastic-opd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: elastic-opd
  policyTypes: [Ingress]
  ingress:
    - from: # on any port, because workers pick free ones
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: elastic-opd
