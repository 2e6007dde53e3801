# Values for the chart of Zero to JupyterHub, which give each notebook 4Gi of a GPU.
singleuser:
  extraResource:
    limits: {tranche.dev/gpu-memory: 4Gi}
scheduling:
  # The chart's own scheduler may be older than the cluster's, and then cannot allocate a share.
  # Tranche packs the notebooks in its place.
  userScheduler: {enabled: false}
