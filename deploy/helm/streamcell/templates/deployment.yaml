apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "streamcell.name" . }}
  labels: {{- include "streamcell.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  # A new pod checks the stored state before it is ready, so a configuration that does not fit replaces nothing.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "streamcell.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "streamcell.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: streamcell
          image: {{ printf "%s:%s" (required "image.repository is required" .Values.image.repository) (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, /etc/streamcell/pipeline.toml, --workers, {{ int .Values.workers | quote }}]
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: http, containerPort: {{ int .Values.http.port }}}
          env:
            {{- if not (hasKey .Values.environment "STREAMCELL_CPUS") }}
            # Without a CPU limit, thread pools would be sized for the whole node.
            - name: STREAMCELL_CPUS
              valueFrom:
                resourceFieldRef:
                  resource: {{ if dig "limits" "cpu" "" (.Values.resources | default dict) }}limits.cpu{{ else }}requests.cpu{{ end }}
            {{- end }}
            {{- range $name, $value := .Values.environment }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
            {{- with .Values.http.tokenSecret }}
            - name: STREAMCELL_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
          {{- with .Values.secrets.environment }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          # /healthz answers while kernels compile and state is restored, however long those take.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/streamcell, readOnly: true}
            - {name: kernels, mountPath: /var/cache/streamcell}
            - {name: spill, mountPath: /tmp}
            {{- range $number, $name := .Values.secrets.files }}
            - {name: secret-{{ $number }}, mountPath: {{ printf "/run/secrets/%s" $name | quote }}, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "streamcell.configName" . }}}
        - {name: kernels, emptyDir: {}}
        - {name: spill, emptyDir: {}}
        {{- range $number, $name := .Values.secrets.files }}
        - name: secret-{{ $number }}
          secret: {secretName: {{ quote $name }}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "streamcell.selector" . | nindent 14 }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
