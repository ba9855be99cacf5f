# Three members, so that any one may be lost. Keep them off preemptible machines if you can.
apiVersion: v1
kind: Service
metadata:
  name: opd-etcd
spec:
  clusterIP: None
  publishNotReadyAddresses: true # members must find each other before any of them is ready
  selector:
    app.kubernetes.io/name: elastic-opd
    app.kubernetes.io/component: etcd
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: opd-etcd
spec:
  serviceName: opd-etcd
  replicas: 3
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  selector:
    matchLabels:
      app.kubernetes.io/name: elastic-opd
      app.kubernetes.io/component: etcd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: elastic-opd
        app.kubernetes.io/component: etcd
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: elastic-opd
              app.kubernetes.io/component: etcd
      containers:
        - name: etcd
          image: registry.k8s.io/etcd:3.6.5-0
          command:
            - etcd
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --listen-client-urls=http://$(POD_IP):2379
            - --listen-peer-urls=http://$(POD_IP):2380
            - --advertise-client-urls=http://$(POD_NAME).opd-etcd:2379
            - --initial-advertise-peer-urls=http://$(POD_NAME).opd-etcd:2380
            - --initial-cluster=opd-etcd-0=http://opd-etcd-0.opd-etcd:2380,opd-etcd-1=http://opd-etcd-1.opd-etcd:2380,opd-etcd-2=http://opd-etcd-2.opd-etcd:2380
            - --auto-compaction-retention=1h
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
          readinessProbe:
            httpGet: {path: /health, port: client}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 2Gi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: opd-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: elastic-opd
      app.kubernetes.io/component: etcd
