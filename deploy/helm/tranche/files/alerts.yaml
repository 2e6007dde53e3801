# These are the Prometheus alert rules that the chart installs with monitoring.alerts.
groups:
- name: tranche
  rules:
  - alert: TrancheGpuUnhealthy
    expr: tranche_gpu_healthy == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.node }}/{{ $labels.gpu }} is out of service"
  - alert: TrancheNodeProblem
    expr: tranche_node_problem{reason!="GpuUnhealthy"} == 1
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.node }} has {{ $labels.reason }}; run kubectl tranche doctor"
  - alert: TrancheDriverNotRegistered
    expr: tranche_driver_registered == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "The kubelet of {{ $labels.node }} has not found the driver"
  - alert: TrancheClaimOverLimit
    expr: increase(tranche_claim_violations_total[10m]) > 0
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.pod }} went over its GPU memory"
  - alert: TrancheGpuOutOfMemory
    # A program may be refused before its claim is first scraped, which increase() does not see.
    expr: >-
      increase(tranche_claim_allocations_refused_total[10m]) > 0
      or (
        tranche_claim_allocations_refused_total > 0
        unless on (namespace, claim) last_over_time(tranche_claim_allocations_refused_total[1h] offset 10m)
      )
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }}/{{ $labels.pod }} ran out of GPU memory; run kubectl tranche why"
  - alert: TranchePrepareFailing
    expr: increase(tranche_prepares_total{outcome="error"}[5m]) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "The driver at {{ $labels.instance }} cannot prepare a claim"
  - alert: TrancheGpuOverbooked
    expr: tranche_node_overbooked_gpus > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "A pod on {{ $labels.node }} waits for an overbooked GPU and cannot be replaced"
  - alert: TrancheBudgetOverrun
    expr: tranche_budget_overrun == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.namespace }} holds more than its GPU budget; run kubectl tranche budgets"
  - alert: TranchePodsWaiting
    expr: sum by (reason) (tranche_unmet_pods) > 0
    for: 30m
    labels: {severity: info}
    annotations:
      summary: "{{ $value }} pods wait for a GPU: {{ $labels.reason }}"
  - alert: TrancheNoLeader
    expr: absent(tranche_controller_leader == 1)
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: No Tranche controller leads, so nothing is explained, placed or repaired
