apiVersion: v2
name: tranche
description: Lets many pods share one NVIDIA GPU, through Dynamic Resource Allocation
type: application
version: 0.3.0
appVersion: 0.3.0
keywords: [gpu, nvidia, dra, mps]
