# kubectl apply -n NAMESPACE -k deploy/picker
# It goes in the engines' namespace, and needs the InferencePool CRD and the Secret `pointsman`. See docs/envoy.md.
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
