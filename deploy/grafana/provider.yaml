apiVersion: 1
providers:
  - name: streamcell
    type: file
    options:
      path: /etc/grafana/dashboards
