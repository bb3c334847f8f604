apiVersion: v1
kind: Service
metadata:
  name: pointsman
  labels:
    app.kubernetes.io/name: pointsman
spec:
  selector:
    app.kubernetes.io/name: pointsman
  ports:
    - name: http
      port: 80
      targetPort: http
---
# Headless, since each replica has its own metrics and takes its own changes.
apiVersion: v1
kind: Service
metadata:
  name: pointsman-admin
  labels:
    app.kubernetes.io/name: pointsman
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: pointsman
  ports:
    - name: admin
      port: 29000
      targetPort: admin
