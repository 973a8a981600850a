# Each alert has an entry in docs/runbook.md. A critical one means that output has stopped.
groups:
  - name: streamcell-engine
    rules:
      - alert: StreamcellDown
        expr: up{job="streamcell"} == 0 or absent(up{job="streamcell"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "streamcell cannot be scraped{{ with $labels.instance }} at {{ . }}{{ end }}"
          runbook: docs/runbook.md#streamcelldown

      - alert: StreamcellPipelineGone
        expr: |
          group by (pipeline) (max_over_time(streamcell_ready[1h])) unless group by (pipeline) (streamcell_ready)
          unless on () absent(up{job="streamcell"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.pipeline }} is left"
          runbook: docs/runbook.md#streamcellpipelinegone

      - alert: StreamcellStuck
        expr: max by (pipeline, instance) (streamcell_stuck) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A worker of {{ $labels.pipeline }} is stuck at {{ $labels.instance }}"
          runbook: docs/runbook.md#streamcellstuck

      - alert: StreamcellBrokerUnreachable
        expr: min by (pipeline, flow) (streamcell_broker_connected) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.flow }} cannot reach Kafka"
          runbook: docs/runbook.md#streamcellbrokerunreachable

      - alert: StreamcellNotReady
        expr: |
          min by (pipeline, flow) (streamcell_ready) == 0
          unless min by (pipeline, flow) (streamcell_broker_connected) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.flow }} has not become ready"
          runbook: docs/runbook.md#streamcellnotready

      - alert: StreamcellStalled
        expr: |
          sum by (pipeline, flow) (streamcell_lag_records > 0 and rate(streamcell_records_in_total[5m]) == 0)
          unless min by (pipeline, flow) (streamcell_broker_connected) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.flow }} has records waiting and reads none"
          runbook: docs/runbook.md#streamcellstalled

      - alert: StreamcellNotCommitting
        expr: max by (pipeline, flow) (increase(streamcell_records_in_total[3m]) > 0 and increase(streamcell_commits_total[3m]) == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.flow }} reads records and commits none"
          runbook: docs/runbook.md#streamcellnotcommitting

      - alert: StreamcellFallingBehind
        expr: |
          sum by (pipeline, flow) (streamcell_lag_records) > 60 * sum by (pipeline, flow) (rate(streamcell_records_in_total[5m]) > 0)
          and sum by (pipeline, flow) (deriv(streamcell_lag_records[10m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.flow }} is over a minute behind, and losing ground"
          runbook: docs/runbook.md#streamcellfallingbehind

      - alert: StreamcellNoInput
        expr: |
          sum by (pipeline, flow) (rate(streamcell_records_in_total[30m])) == 0
          and sum by (pipeline, flow) (streamcell_lag_records) == 0
          and sum by (pipeline, flow) (streamcell_tasks) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.flow }} is healthy, and nothing arrives"
          runbook: docs/runbook.md#streamcellnoinput

      - alert: StreamcellDeadLetters
        expr: |
          sum by (pipeline, flow) (rate(streamcell_dead_letters_total[10m]))
          / sum by (pipeline, flow) (rate(streamcell_records_in_total[10m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.flow }} cannot use {{ $value | humanizePercentage }} of its records"
          runbook: docs/runbook.md#streamcelldeadletters

      - alert: StreamcellRestarting
        expr: |
          max by (pipeline, instance) (
            increase(streamcell_worker_restarts_total[15m]) > 2.5 or resets(streamcell_uptime_seconds[15m]) > 2
          )
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.pipeline }} keep dying at {{ $labels.instance }}"
          runbook: docs/runbook.md#streamcellrestarting

      - alert: StreamcellRebalancing
        expr: max by (pipeline, flow) (increase(streamcell_rebalances_total[10m]) / ignoring (flow) group_left () (streamcell_workers > 0)) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The tasks of {{ $labels.pipeline }}.{{ $labels.flow }} keep moving between workers"
          runbook: docs/runbook.md#streamcellrebalancing

  - name: streamcell-models
    rules:
      - alert: StreamcellWorseThanHoldLast
        expr: |
          sqrt(
            sum by (pipeline, flow, step, target) (increase(streamcell_squared_error_total[6h]))
            / (sum by (pipeline, flow, step, target) (increase(streamcell_hold_last_squared_error_total[6h])) > 0)
          ) > 1.25
          and sum by (pipeline, flow, step, target) (increase(streamcell_labels_scored_total[6h])) >= 20
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.pipeline }}.{{ $labels.flow }} predicts {{ $labels.target }} with {{ $value | printf "%.1f" }} times the error of its last label'
          runbook: docs/runbook.md#streamcellworsethanholdlast

      - alert: StreamcellPoorQuality
        expr: |
          sum by (pipeline, flow, step, target) (rate(streamcell_answers_total{quality=~"bad_input|extrapolating|stale"}[10m]))
          / sum by (pipeline, flow, step, target) (rate(streamcell_answers_total[10m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Most values of {{ $labels.target }} in {{ $labels.pipeline }}.{{ $labels.flow }} are flagged"
          runbook: docs/runbook.md#streamcellpoorquality

      - alert: StreamcellSuspectValues
        expr: |
          sum by (pipeline, flow, step, target) (rate(streamcell_answers_total{quality="suspect"}[30m]))
          / sum by (pipeline, flow, step, target) (rate(streamcell_answers_total[30m])) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the values of {{ $labels.target }} in {{ $labels.pipeline }}.{{ $labels.flow }} are suspect"
          runbook: docs/runbook.md#streamcellsuspectvalues

      - alert: StreamcellUnitDrifting
        expr: sum by (pipeline, flow, step) (streamcell_drifting_keys) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} unit(s) of {{ $labels.pipeline }}.{{ $labels.flow }} drift, by step {{ $labels.step }}"
          runbook: docs/runbook.md#streamcellunitdrifting

      - alert: StreamcellLabelsStopped
        expr: |
          min by (pipeline, flow, step, target) (streamcell_label_age_seconds) > 24 * 3600
          and sum by (pipeline, flow, step, target) (rate(streamcell_answers_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.flow }} has learned no label of {{ $labels.target }} for a day"
          runbook: docs/runbook.md#streamcelllabelsstopped

      - alert: StreamcellLabelsUnmatched
        expr: |
          sum by (pipeline, flow, step, target) (increase(streamcell_labels_total{outcome="unmatched"}[6h])) >= 3
          > sum by (pipeline, flow, step, target) (increase(streamcell_labels_total{outcome="learned"}[6h]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Most labels of {{ $labels.target }} in {{ $labels.pipeline }}.{{ $labels.flow }} find no sample"
          runbook: docs/runbook.md#streamcelllabelsunmatched

  - name: streamcell-cameras
    rules:
      - alert: StreamcellCameraDown
        expr: |
          min by (pipeline, flow) (streamcell_camera_frame_age_seconds) > 60
          and sum by (pipeline, flow) (streamcell_tasks) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The camera of {{ $labels.pipeline }}.{{ $labels.flow }} sends no frames"
          runbook: docs/runbook.md#streamcellcameradown

      - alert: StreamcellCameraFault
        expr: sum by (pipeline, flow, state) (streamcell_camera_state) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A camera of {{ $labels.pipeline }}.{{ $labels.flow }} is {{ $labels.state }}"
          runbook: docs/runbook.md#streamcellcamerafault

      - alert: StreamcellCameraDropping
        expr: |
          sum by (pipeline, flow) (rate(streamcell_camera_dropped_frames_total[5m]) + rate(streamcell_camera_damaged_frames_total[5m]))
          / sum by (pipeline, flow) (rate(streamcell_camera_frames_total[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}.{{ $labels.flow }} loses {{ $value | humanizePercentage }} of its frames"
          runbook: docs/runbook.md#streamcellcameradropping
