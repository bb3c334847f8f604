# Valkey holds the state that the replicas share. They keep routing while it is down, so one pod is enough.
# The pushed policies and filters are on its disk, since a gateway's own state ends with its pod.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: pointsman-valkey
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 4Gi
---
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
        fsGroup: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: valkey
          image: valkey/valkey:8.1
          command: [valkey-server]
          # When memory is short, only keys that expire are dropped, and the pushes are not among those.
          args: [--requirepass, $(PASSWORD), --dir, /data, --save, "", --appendonly, "yes", --appendfsync, everysec,
                 --maxmemory, 512mb, --maxmemory-policy, volatile-lru]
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
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: pointsman-valkey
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
