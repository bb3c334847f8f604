# Name this pool in the backendRefs of your HTTPRoute.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: engines
spec:
  # Set these two to the labels and the port of your engines' pods.
  selector:
    matchLabels:
      app: vllm
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: pointsman-picker
    port:
      number: 9002
    # With FailOpen, requests would pass by every filter while the picker is down.
    failureMode: FailClose
