//! Workers found in Kubernetes and in DNS.
