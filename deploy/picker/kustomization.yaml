# kubectl apply -n NAMESPACE -k deploy/picker
# Apply this in the engines' namespace. It needs the InferencePool CRD and the Secret `pointsman`. See docs/envoy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - picker.yaml
  - pool.yaml
images:
  # Name the image that you built from deploy/Dockerfile and pushed.
  - name: pointsman
    newName: pointsman
    newTag: 0.1.0
