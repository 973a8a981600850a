apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "streamcell.name" . }}
  labels: {{- include "streamcell.labels" . | nindent 4 }}
data:
  pipeline.toml: {{ include "streamcell.config" . | toYaml | indent 2 | trim }}
