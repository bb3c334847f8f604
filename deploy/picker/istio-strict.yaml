# For Istio: kubectl apply -n NAMESPACE -f deploy/picker/istio-strict.yaml, in the namespace of the Gateway.
#
# When Istio does not know the picker's choice yet, or retries, it takes any pod of the pool, even one that a filter
# removed. This gives its load balancer a fallback that finds no pod, so that the client gets 503 instead.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: engines-strict
spec:
  configPatches:
    - applyTo: CLUSTER
      match:
        context: GATEWAY
        cluster:
          # The host in istio.yaml, in full. Put the engines' namespace in place of `llm`.
          service: engines-ip-9187cc2a.llm.svc.cluster.local
      patch:
        # MERGE would add this policy after Istio's own, and Envoy uses only the first.
        operation: MERGE_AND_REPLACE_LIST
        value:
          load_balancing_policy:
            policies:
              - typed_extension_config:
                  name: envoy.load_balancing_policies.override_host
                  typed_config:
                    "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost
                    override_host_sources:
                      - metadata: { key: envoy.lb, path: [{ key: x-gateway-destination-endpoint }] }
                    selected_host_key: { key: envoy.lb, path: [{ key: x-gateway-destination-endpoint-served }] }
                    fallback_policy:
                      policies:
                        - typed_extension_config:
                            name: envoy.load_balancing_policies.subset
                            typed_config:
                              "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.subset.v3.Subset
                              # No pod has this key, so there is no subset to choose from.
                              subset_selectors: [{ keys: [pointsman-no-fallback] }]
                              fallback_policy: NO_FALLBACK
                              subset_lb_policy:
                                policies:
                                  - typed_extension_config:
                                      name: envoy.load_balancing_policies.round_robin
                                      typed_config:
                                        "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.round_robin.v3.RoundRobin
