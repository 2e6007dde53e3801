{{- /* It is a template and not in crds/, so that Helm upgrades and removes it. */ -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: learnedsizes.tranche.dev}
spec:
  group: tranche.dev
  scope: Namespaced
  names: {kind: LearnedSize, plural: learnedsizes, singular: learnedsize}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        description: The GPU memory that a workload with tranche.dev/autosize has needed. Delete it to start anew.
        type: object
        properties:
          spec: {type: object, x-kubernetes-preserve-unknown-fields: true, x-kubernetes-map-type: atomic}
    additionalPrinterColumns:
    - {name: Sizes, type: string, jsonPath: .spec.summary}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
