apiVersion: v1
kind: ServiceAccount
metadata:
  name: pointsman-picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pointsman-picker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pointsman-picker
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: pointsman-picker
subjects:
  - kind: ServiceAccount
    name: pointsman-picker
