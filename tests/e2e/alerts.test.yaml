# These cases for `promtool test rules` check that every alert fires on a cluster with problems,
# and that none fires on a healthy one.
rule_files: [../../deploy/helm/tranche/files/alerts.yaml]
tests:
- name: sick
  input_series:
  - {series: 'tranche_gpu_healthy{node="a", gpu="g"}', values: 0x40}
  - {series: 'tranche_node_problem{node="a", reason="NvmlFailed"}', values: 1x40}
  - {series: 'tranche_driver_registered{node="a"}', values: 0x40}
  - {series: 'tranche_claim_violations_total{pod="p"}', values: 0+1x40}
  - {series: 'tranche_claim_allocations_refused_total{claim="again"}', values: 0+1x40}
  - {series: 'tranche_claim_allocations_refused_total{claim="at-its-start"}', values: _x30 1x10}
  - {series: 'tranche_prepares_total{outcome="error"}', values: 0+1x40}
  - {series: 'tranche_node_overbooked_gpus{node="a"}', values: 1x40}
  - {series: 'tranche_unmet_pods{reason="GpuFull"}', values: 2x40}
  - {series: 'tranche_budget_overrun{namespace="a"}', values: 1x40}
  - {series: tranche_controller_leader, values: 0x40}
  promql_expr_test:
  - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 35m, exp_samples: [{value: 11}]}
- name: healthy
  input_series:
  - {series: 'tranche_gpu_healthy{node="a", gpu="g"}', values: 1x40}
  - {series: 'tranche_driver_registered{node="a"}', values: 1x40}
  - {series: 'tranche_claim_violations_total{pod="p"}', values: 3x40}
  - {series: 'tranche_claim_allocations_refused_total{claim="long-ago", instance="old"}', values: 3x30}
  - {series: 'tranche_claim_allocations_refused_total{claim="long-ago", instance="new"}', values: _x30 3x10}
  - {series: 'tranche_prepares_total{outcome="ok"}', values: 0+1x40}
  - {series: 'tranche_node_overbooked_gpus{node="a"}', values: 0x40}
  - {series: 'tranche_unmet_pods{reason="GpuFull"}', values: 0x40}
  - {series: 'tranche_budget_overrun{namespace="a"}', values: 0x40}
  - {series: tranche_controller_leader, values: 1x40}
  promql_expr_test:
  - {expr: ALERTS, eval_time: 35m, exp_samples: []}
