apiVersion: apps/v1
kind: Deployment
metadata:
  name: pointsman-picker
spec:
  # For more, add --share-state as deploy/kubernetes does.
  replicas: 1
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/name: pointsman-picker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: pointsman-picker }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "29000" }
    spec:
      serviceAccountName: pointsman-picker
      enableServiceLinks: false
      # The delay, the grace period of 180 s, and 10 s for the last bytes to leave.
      terminationGracePeriodSeconds: 200
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: pointsman
          image: pointsman
          args:
            - --inference-pool=engines
            - --picker-only
            - "--picker-host=::"
            - --picker-port=9002
            - --picker-health-port=9003
            - "--admin-host=::"
            - --shutdown-delay-secs=10
            - --cache-dir=/cache/pointsman
            - --log-json
          env:
            - name: POINTSMAN_ADMIN_API_KEY
              valueFrom:
                secretKeyRef: { name: pointsman, key: admin-api-key }
          ports:
            - { name: ext-proc, containerPort: 9002 }
            - { name: admin, containerPort: 29000 }
          startupProbe:
            grpc: { port: 9003, service: liveness }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            grpc: { port: 9003, service: liveness }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: { port: 9003, service: readiness }
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: state, mountPath: /var/lib/pointsman }
      volumes:
        - name: cache
          emptyDir: { sizeLimit: 2Gi }
        # Pushed policies and filters are kept here, and end with the pod.
        - name: state
          emptyDir: { sizeLimit: 2Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: pointsman-picker
spec:
  selector: { app.kubernetes.io/name: pointsman-picker }
  ports:
    - { name: ext-proc, port: 9002, appProtocol: http2 }
