image:
  # Required. Build deploy/Dockerfile and push it to a registry of your own.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required: the pipeline's TOML, as in --set-file config=pipeline.toml. The chart writes [http], so leave that out.
# Every flow needs a Kafka source or sink, or each replica would run it.
config: ""

# Text files to put beside it, such as the module of type = "my_steps:Smooth":
# --set-file 'files.my_steps\.py=my_steps.py'
files: {}

# Pods. Those beyond the pipeline's tasks stand by.
replicas: 2
# Processes in each pod.
workers: 1

http:
  port: 9464
  stuckSeconds: 60
  # An existing Secret whose key `token` is the live page's password. Without it there is no page.
  tokenSecret: ""

# Existing Secrets. The chart makes none, so that no password passes through Helm's values.
secrets:
  # Each of their keys becomes a variable, which the configuration reads as ${NAME}.
  environment: []
  # Each is mounted at /run/secrets/<its name>/, for password_file and the TLS files. Only these rotate
  # without a restart.
  files: []

# Plain variables, by name.
environment: {}

# For each worker, allow 500 MB and the pipeline's model_megabytes (1024 by default), and 100 MB a camera.
resources:
  requests:
    cpu: "1"
    memory: 1Gi
  limits:
    memory: 2Gi

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# For model files, say.
extraVolumes: []
extraVolumeMounts: []

# The image names its user, and runs as any other, such as the one that OpenShift chooses.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
# An existing one, as for an IAM role on Amazon EKS.
serviceAccountName: ""

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
