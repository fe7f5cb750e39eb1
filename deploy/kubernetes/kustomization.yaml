# kubectl create secret generic tensorops --from-literal=TENSOROPS_API_KEYS=...
# kubectl apply -k deploy/kubernetes
#
# The service `tensorops` scales out and keeps nothing. Programs, resident tensors and, without PostgreSQL, jobs
# belong to one data folder, so their callers use `tensorops-resident`, which has a volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [stateless.yaml, resident.yaml]
images:
  - name: tensorops
    newTag: 0.1.0
replacements:
  - source: { kind: Deployment, name: tensorops, fieldPath: spec.template.spec.containers }
    targets:
      - select: { kind: StatefulSet }
        fieldPaths: [spec.template.spec.containers]
