"""Engines that come and go by themselves: in etcd, in Kubernetes, or as TensorRT-LLM registers them."""
