apiVersion: v2
name: baton
description: A language-model inference cluster of gateways, workers and etcd
type: application
version: 0.1.0
appVersion: 0.1.0
# The first with the `sleep` hook, which a gateway needs and an image without a shell lacks.
kubeVersion: ">=1.30.0-0"
