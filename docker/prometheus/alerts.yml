groups:
  - name: hipserve
    rules:
      - alert: HipserveDown
        expr: up{job="hipserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. The last line of its log gives the cause of a failed start."

      - alert: HipserveDeviceDown
        expr: hipserve_device_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} does not come back. Run hipserve doctor there."

      - alert: HipserveDeviceRestarted
        expr: increase(hipserve_device_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} restarted and lost its buffers. The log's event 'device lost' says why."

      # A series starts with its first error, which increase() does not count. The second term does.
      - alert: HipserveInternalErrors
        expr: |
          increase(hipserve_errors_total{code="internal"}[15m]) > 0
          or (hipserve_errors_total{code="internal"} unless hipserve_errors_total{code="internal"} offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} met a bug on {{ $labels.route }}. Please report the log's traceback."

      - alert: HipserveOverloaded
        expr: |
          sum by (instance) (rate(hipserve_errors_total{code="overloaded"}[5m]))
          / sum by (instance) (rate(hipserve_requests_total{route!~"/metrics|/v2/health/.*"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns away over 5% of its requests. Add devices or replicas."

      - alert: HipserveMemoryNearlyFull
        expr: hipserve_device_memory_used_bytes / hipserve_device_memory_budget_bytes > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} is over 95% full. Look for buffers that nobody frees."
