# Envoy on port 10000, in front of `pointsman --picker-port 9002`. See docs/envoy.md.
static_resources:
  listeners:
    - address:
        socket_address: { address: 127.0.0.1, port_value: 10000 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: inference
                # Above the picker's --max-hold-secs, and the longest silence of an unstreamed reply.
                stream_idle_timeout: 1800s
                # A client's own id is then the one that `pointsman explain` takes.
                preserve_external_request_id: true
                upgrade_configs: [{ upgrade_type: websocket }]
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          route: { cluster: workers, timeout: 0s }
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: { cluster_name: picker }
                        # For a picker with --picker-api-key, which it needs off loopback if the workers have keys:
                        # initial_metadata: [{ key: x-pointsman-picker-key, value: "PICKER_KEY" }]
                      # Leave failure_mode_allow off. Only the picker applies the keys and the filters.
                      message_timeout: 1800s
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                      metadata_options:
                        forwarding_namespaces: { untyped: [envoy.lb, envoy.lb.subset_hint] }
                        receiving_namespaces: { untyped: [envoy.lb] }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: workers
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      # The picker's choice is read from metadata, which a client cannot set, and not from the header of the same name.
      original_dst_lb_config:
        metadata_key: { key: envoy.lb, path: [{ key: x-gateway-destination-endpoint }] }
      circuit_breakers:
        thresholds: [{ max_connections: 40000, max_pending_requests: 40000, max_requests: 40000 }]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http_protocol_options: {} }
          # Engines close an idle connection after 5 s. A request that is sent at that moment gets 503.
          common_http_protocol_options: { idle_timeout: 3s }
    - name: picker
      type: STATIC
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 9002 }
      circuit_breakers:
        thresholds: [{ max_connections: 40000, max_pending_requests: 40000, max_requests: 40000 }]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: {} }
      # Envoy does not verify the picker's self-signed certificate. With --picker-plaintext, leave out the rest of this file.
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
