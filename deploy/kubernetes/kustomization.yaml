# kubectl apply -n NAMESPACE -k deploy/kubernetes
# Apply this in the engines' namespace. It needs the Secret `pointsman` there. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - gateway.yaml
  - service.yaml
  - valkey.yaml
images:
  # Name the image that you built from deploy/Dockerfile and pushed.
  - name: pointsman
    newName: pointsman
    newTag: 0.1.0
