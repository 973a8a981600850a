{{- define "streamcell.name" -}}
{{- ternary .Release.Name (printf "%s-streamcell" .Release.Name) (contains "streamcell" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "streamcell.configName" -}}
{{ include "streamcell.name" . }}-{{ print (include "streamcell.config" .) (toJson .Values.files) | sha256sum | trunc 10 }}
{{- end }}

{{- define "streamcell.selector" -}}
app.kubernetes.io/name: streamcell
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "streamcell.labels" -}}
{{ include "streamcell.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "streamcell.config" -}}
{{- $config := required "config is required: pass --set-file config=pipeline.toml" .Values.config | trimPrefix "\ufeff" | replace "\r\n" "\n" -}}
{{- if regexMatch `(?m)^\s*(\[\s*http\s*\]|http\s*[.=])` $config }}
{{- fail "config has an [http] table, which the chart writes: remove it, and use the chart's http values" }}
{{- end -}}
{{ $config }}

[http]
host = "::"
port = {{ int .Values.http.port }}
stuck_seconds = {{ int .Values.http.stuckSeconds }}
{{- if .Values.http.tokenSecret }}
token = "${STREAMCELL_TOKEN}"
{{- end }}
{{- end }}
