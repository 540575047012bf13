apiVersion: v2
name: mbt
description: The mbt-runner controller, its store and an MLflow server
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
