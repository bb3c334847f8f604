# What the replicas share. They route on without it and fill it again, so it has one pod and no disk.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pointsman-valkey
  labels:
    app.kubernetes.io/name: pointsman-valkey
spec:
  replicas: 1
  # Two at once would split the replicas between them.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: pointsman-valkey
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pointsman-valkey
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: valkey
          image: valkey/valkey:8.1
          command: [valkey-server]
          args: [--requirepass, $(PASSWORD), --save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef:
                  name: pointsman
                  key: valkey-password
          ports:
            - name: valkey
              containerPort: 6379
          readinessProbe:
            tcpSocket:
              port: valkey
            periodSeconds: 2
          livenessProbe:
            tcpSocket:
              port: valkey
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
            limits:
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: pointsman-valkey
  labels:
    app.kubernetes.io/name: pointsman-valkey
spec:
  selector:
    app.kubernetes.io/name: pointsman-valkey
  ports:
    - name: valkey
      port: 6379
      targetPort: valkey
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pointsman-valkey
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: pointsman-valkey
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: pointsman
      ports:
        - port: valkey
