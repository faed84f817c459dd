# For `promtool test rules`. Replica a has each trouble in turn, and replica b stays just short of it.
rule_files: [../../docker/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="hipserve", instance="a"}', values: 1 0 0 0 1+0x40}
      - {series: 'up{job="hipserve", instance="b"}', values: 1 1 0 0 1+0x40}
      - {series: 'hipserve_device_ready{instance="a", device="hip:0"}', values: 1 0 0 0 1+0x40}
      - {series: 'hipserve_device_ready{instance="b", device="hip:0"}', values: 1 1 0 0 1+0x40}
      - {series: 'hipserve_device_restarts_total{instance="a", device="hip:0"}', values: 0+0x4 1+0x40}
      - {series: 'hipserve_device_restarts_total{instance="b", device="hip:0"}', values: 3+0x44}
      - {series: 'hipserve_errors_total{instance="a", route="/v2/plans", code="internal"}', values: _x5 1+0x24 2+0x10}
      - {series: 'hipserve_errors_total{instance="b", route="/v2/plans", code="invalid_graph"}', values: 0+50x44}
      - {series: 'hipserve_errors_total{instance="a", route="/v2/plans", code="overloaded"}', values: 0+6x20 120+0x24}
      - {series: 'hipserve_errors_total{instance="b", route="/v2/plans", code="overloaded"}', values: 0+4x44}
      - {series: 'hipserve_requests_total{instance="a", route="/v2/plans"}', values: 0+100x44}
      - {series: 'hipserve_requests_total{instance="a", route="/v2/health/ready"}', values: 0+100x44}
      - {series: 'hipserve_requests_total{instance="b", route="/v2/plans"}', values: 0+100x44}
      - {series: 'hipserve_device_memory_used_bytes{instance="a", device="hip:0"}', values: 96+0x20 0+0x24}
      - {series: 'hipserve_device_memory_used_bytes{instance="b", device="hip:0"}', values: 94+0x44}
      - {series: 'hipserve_device_memory_budget_bytes{instance="a", device="hip:0"}', values: 100+0x44}
      - {series: 'hipserve_device_memory_budget_bytes{instance="b", device="hip:0"}', values: 100+0x44}
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="HipserveDown", instance="a"}', value: 1}
          - {labels: '{alertname="HipserveDeviceDown", instance="a"}', value: 1}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="HipserveDeviceRestarted", instance="a"}', value: 1}
          - {labels: '{alertname="HipserveInternalErrors", instance="a"}', value: 1}
          - {labels: '{alertname="HipserveOverloaded", instance="a"}', value: 1}
          - {labels: '{alertname="HipserveMemoryNearlyFull", instance="a"}', value: 1}
      - expr: *firing
        eval_time: 28m
        exp_samples: []
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="HipserveInternalErrors", instance="a"}', value: 1}
