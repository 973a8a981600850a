apiVersion: v2
name: streamcell
description: Workers of one streamcell pipeline, whose state lives in Kafka.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
