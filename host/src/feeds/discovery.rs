//! Finds workers in Kubernetes and in DNS.
