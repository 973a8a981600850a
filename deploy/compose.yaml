# A whole system on one host, reachable from that host only:
#   export STREAMCELL_TOKEN=$(openssl rand -hex 16)
#   docker compose -f deploy/compose.yaml up --build
name: streamcell

x-streamcell: &streamcell
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  depends_on:
    kafka:
      condition: service_healthy

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_NUM_PARTITIONS: 2
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # The feeder's frames would fill a disk within days. State topics set their own retention.
      KAFKA_LOG_RETENTION_BYTES: 1073741824
      KAFKA_LOG_SEGMENT_BYTES: 134217728
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 15s
      timeout: 20s
      start_period: 60s

  streamcell:
    <<: *streamcell
    ports: ["127.0.0.1:9464:9464"]
    environment:
      KAFKA_BROKER: kafka:19092
      STREAMCELL_TOKEN: ${STREAMCELL_TOKEN:?set it to the password of the live page and Grafana, 16 characters or more}
    volumes:
      - ./pipeline.toml:/etc/streamcell/pipeline.toml:ro
      - kernels:/var/cache/streamcell
    tmpfs: [/tmp]
    stop_grace_period: 15s

  feeder:
    <<: *streamcell
    entrypoint: [python, -m, streamcell.demo.feeder]
    command: ["kafka:19092"]
    healthcheck:
      disable: true

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${STREAMCELL_TOKEN:?}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/streamcell.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/streamcell.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/streamcell.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/streamcell.json:ro

volumes:
  kafka:
  kernels:
  prometheus:
