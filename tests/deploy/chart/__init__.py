"""The Helm chart's tests. They are a package so that pytest stops the cluster after the last of them."""
