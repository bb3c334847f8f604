apiVersion: v1
kind: ServiceAccount
metadata:
  name: pointsman
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pointsman
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pointsman
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: pointsman
subjects:
  - kind: ServiceAccount
    name: pointsman
