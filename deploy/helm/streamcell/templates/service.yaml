apiVersion: v1
kind: Service
metadata:
  name: {{ include "streamcell.name" . }}
  labels: {{- include "streamcell.labels" . | nindent 4 }}
spec:
  # Each pod has figures of its own, and those of a pod that is not ready matter most.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "streamcell.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.http.port }}, targetPort: http}
