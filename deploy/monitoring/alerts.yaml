# Prometheus rules. deploy/runbook.md says what to do about each.
# Name the scrape job tensorops. In Kubernetes any name will do, if pods' labels are mapped as Prometheus's chart does.
groups:
  - name: tensorops
    rules:
      - alert: TensoropsDown
        # A pod that is gone has no `up`, so this also looks for a metric that every server has: in each
        # deployment that had it within a day, and anywhere at all. Each case is silent while one above it fires.
        expr: |
          up{job="tensorops"} == 0 or up{app_kubernetes_io_name=~"tensorops|tensorops-resident"} == 0
          or on (job, namespace, app_kubernetes_io_name) (
            group by (job, namespace, app_kubernetes_io_name) (last_over_time(tensorops_memory_budget_bytes[1d]))
            unless group by (job, namespace, app_kubernetes_io_name) (tensorops_memory_budget_bytes)
          )
          or on () absent(tensorops_memory_budget_bytes)
        for: 2m
        labels: { severity: page }
        annotations: { summary: '{{ or $labels.instance $labels.app_kubernetes_io_name "tensorops" }} cannot be scraped' }
      - alert: TensoropsInternalErrors
        expr: increase(tensorops_errors_total{code="internal"}[10m]) > 0
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} has hit a bug" }
      - alert: TensoropsOverloaded
        expr: sum(rate(tensorops_errors_total{code="overloaded"}[5m])) / sum(rate(tensorops_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: page }
        annotations: { summary: "Over 5% of requests are turned away" }
      - alert: TensoropsStoreUnavailable
        expr: rate(tensorops_errors_total{code="unavailable"}[2m]) > 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} cannot reach one of its stores" }
      - alert: TensoropsSlow
        expr: histogram_quantile(0.99, sum by (le, op) (rate(tensorops_request_seconds_bucket[5m]))) > 2.5
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "1% of {{ $labels.op }} calls take over 2.5 s" }
      - alert: TensoropsStorageFilling
        expr: tensorops_resident_bytes / tensorops_resident_quota_bytes > 0.9 or increase(tensorops_errors_total{code="storage_full"}[10m]) > 0
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} is running out of room for resident tensors" }
      - alert: TensoropsJobsStuck
        expr: max(tensorops_job_stalled_seconds) > 3600
        labels: { severity: ticket }
        annotations: { summary: "A job has made no progress for an hour" }
      - alert: TensoropsCompilerFailing
        expr: tensorops_kernel_compiles_total{outcome="failed"} > 0
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} is running some work at NumPy's speed" }
