# Each configuration has a ConfigMap of its own, which Helm leaves in place. After an upgrade that is refused,
# the old pods still need theirs to restart.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "streamcell.configName" . }}
  labels: {{- include "streamcell.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
immutable: true
data:
  pipeline.toml: {{ include "streamcell.config" . | toYaml | indent 2 | trim }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
